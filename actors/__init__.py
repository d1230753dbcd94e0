"""The trio tasks that serve a loaded model, and the messages between them. Start reading at channels.py."""
