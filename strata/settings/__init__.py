"""The settings: what each may hold, where a value can come from, and which value is in force."""
