"""What the tests share: tiny models, the GPU emulator, and ways to run the engine and the server."""
