"""The client that a robot uses to talk to a policy server. It runs on Python 3.8 and does not need torch."""

from objdream.client.connection import Client, Interlock, RemoteRollout, ServerError
from objdream.client.driver import Driver

__all__ = ["Client", "Driver", "Interlock", "RemoteRollout", "ServerError"]
