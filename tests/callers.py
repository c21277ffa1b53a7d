"""A server as the holder of one key sees it."""

from serving import Asking


class Caller(Asking):
    def __init__(self, server, key):
        self.model, self.client = server.model, server.client.with_options(api_key=key)
