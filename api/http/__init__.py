"""The HTTP server: OpenAI's and Anthropic's APIs, monitoring, and the page."""
