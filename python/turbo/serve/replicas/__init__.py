"""`turbo serve --replicas`: a front that relays each request to one of several ordinary servers.

Ray Serve places those, watches them and replaces them. Requests and answers go by plain HTTP, and never through Ray.
Only `cluster`, `deployment`, `isolation` and `worker` import Ray.
"""
