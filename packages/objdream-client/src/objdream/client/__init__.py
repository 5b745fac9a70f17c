"""The robot's side of a policy server. It needs neither torch nor a recent Python."""

from objdream.client.connection import Client, Interlock, RemoteRollout, ServerError
from objdream.client.driver import Driver

__all__ = ["Client", "Driver", "Interlock", "RemoteRollout", "ServerError"]
