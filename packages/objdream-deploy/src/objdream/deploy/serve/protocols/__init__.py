"""Robot protocols, which translate between a client's requests and a policy.

Another package can add a protocol with the names that are exported here. See `docs/adding-a-protocol.md`.
"""

from objdream.deploy.serve.protocols.base import (
    EXTERNAL_CAMERA,
    OTHER_CAMERA,
    Request,
    RobotProtocol,
    read_field,
    read_numbers,
)

__all__ = ["EXTERNAL_CAMERA", "OTHER_CAMERA", "Request", "RobotProtocol", "read_field", "read_numbers"]
