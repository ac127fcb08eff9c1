"""The HTTP server. Private to turbo: its interface is `turbo serve` and the routes."""
