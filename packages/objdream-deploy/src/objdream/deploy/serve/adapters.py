"""Finds the robot protocol of a request, and turns the request into an observation for the policy."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from objdream.core.data.checks import has_proportions
from objdream.core.errors import ErrorCode, ObjDreamError, first_line
from objdream.core.plugins import load_plugin, plugin_names
from objdream.deploy.serve.protocols import EXTERNAL_CAMERA, Request, RobotProtocol, read_field
from objdream.deploy.serve.protocols.built_in import BUILT_IN_PROTOCOLS, SHARED_CAMERA_ALIASES
from objdream.vla.spec.policy_spec import PolicySpec

MAX_LISTED_CAMERAS = 10  # The most camera names from a request that an error message repeats.


class ClientObservation(NamedTuple):
    """The contents of one request, in the dataset's names and units. The policy has not checked them yet."""

    images: dict[str, Any]
    """An upright RGB frame [H, W, 3] for each of the policy's cameras."""
    state: Any
    """The robot's state [S]."""
    committed: Any
    """The actions [k, A] that the next chunk must start with, or None."""
    sent: Any
    """The actions [k, A] that the robot has run since its last request, or None."""


class RequestAdapter:
    """The reader of requests for one policy. It holds every built-in protocol and every installed one."""

    def __init__(self, spec: PolicySpec) -> None:
        self.spec = spec
        self._installed = {name: _load_protocol(name)(spec) for name in plugin_names("protocols")}
        self._built_in = [protocol_class(spec) for protocol_class in BUILT_IN_PROTOCOLS]
        self._camera_names = {
            type(protocol): _accepted_camera_names(spec, {**SHARED_CAMERA_ALIASES, **protocol.camera_aliases})
            for protocol in [*self._installed.values(), *self._built_in]
        }

    def find_protocol(self, request: Request) -> RobotProtocol:
        """Returns the protocol that recognises the request. An installed protocol comes before the built-in ones.

        Raises an error if several installed protocols recognise the request. `NativeProtocol` takes any request that no
        other protocol recognises.
        """
        names = [name for name, protocol in self._installed.items() if protocol.recognises(request)]
        if len(names) > 1:
            raise ObjDreamError(
                f"the protocols {' and '.join(names)} each recognise this request: uninstall all but one of them",
                ErrorCode.INVALID_REQUEST,
            )
        if names:
            return self._installed[names[0]]
        return next(protocol for protocol in self._built_in if protocol.recognises(request))

    def read(self, protocol: RobotProtocol, request: Request, as_recorded: bool = False) -> ClientObservation:
        """Reads the observation from a request.

        `as_recorded` says that the frames have the orientation and the colour order in which the dataset stored them.
        """
        state = protocol.read_state(request)
        images = self._read_images(protocol, request, as_recorded)
        if state is None:
            raise ObjDreamError(
                f"state is missing: send its {len(self.spec.states)} numbers", ErrorCode.INVALID_OBSERVATION
            )
        committed = None if request.get("committed") is None else protocol.read_actions(request, "committed")
        sent = None if request.get("sent") is None else protocol.read_actions(request, "sent")
        return ClientObservation(images, state, committed, sent)

    def _read_images(self, protocol: RobotProtocol, request: Request, as_recorded: bool) -> dict[str, Any]:
        received = protocol.read_images(request)
        images = {}
        for camera, names in self._camera_names[type(protocol)].items():
            frame = read_field(received, *names)
            if frame is None:
                raise _missing_camera_error(camera, received)
            # Anything else is passed on unchanged, and `validate_images` then says what is wrong with it.
            if isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.size:
                frame = _remove_padding(_channels_last(frame), self.spec.cameras[camera])
                frame = protocol.convert_frame(frame)
                if as_recorded:
                    frame = self.spec.conventions.to_upright_rgb(frame)
            images[camera] = frame
        return images


def _load_protocol(name: str) -> type[RobotProtocol]:
    """Imports the protocol class that an installed package has registered under `name`."""
    try:
        loaded = load_plugin("protocols", name)
    except (ImportError, AttributeError) as error:
        raise ObjDreamError(
            f"the protocol {name!r} could not be imported ({first_line(error)}): repair or uninstall its package",
            ErrorCode.NOT_INSTALLED,
        ) from error
    if not (isinstance(loaded, type) and issubclass(loaded, RobotProtocol)):
        raise ObjDreamError(f"the protocol {name!r} is not a subclass of RobotProtocol: correct its entry point")
    return loaded


def _accepted_camera_names(spec: PolicySpec, aliases: Mapping[str, str]) -> dict[str, list[str]]:
    """Maps each of the policy's cameras to the names under which a request may send it, in order of preference."""
    short_names = [camera.rpartition(".")[2] for camera in spec.cameras]
    names = {camera: [camera] for camera in spec.cameras}
    for camera, short_name in zip(spec.cameras, short_names, strict=True):
        if short_names.count(short_name) == 1:
            names[camera].append(short_name)
    other_cameras = [camera for camera in spec.cameras if camera != spec.external_camera]
    for alias, word in aliases.items():
        if word == EXTERNAL_CAMERA:
            matches = [spec.external_camera]
        else:
            matches = [camera for camera in other_cameras if word.casefold() in camera.casefold()]
        if len(matches) == 1 and alias not in short_names:
            names[matches[0]].append(alias)
    return names


def _missing_camera_error(camera: str, received: Mapping[Any, Any]) -> ObjDreamError:
    names = [name for name, value in received.items() if isinstance(value, np.ndarray) and value.ndim > 2]
    listed = ", ".join(f"{name!r:.60}" for name in names[:MAX_LISTED_CAMERAS])
    return ObjDreamError(
        f"camera {camera!r} is missing: send its frame under that name, as a uint8 array [H, W, 3] "
        f"(keys in the request that hold an image array: {listed or 'none'})",
        ErrorCode.INVALID_OBSERVATION,
    )


def _channels_last(frame: np.ndarray) -> np.ndarray:
    """Converts a frame [3, H, W] to [H, W, 3], and returns any other frame unchanged."""
    return np.moveaxis(frame, 0, 2) if frame.shape[0] == 3 and frame.shape[2] != 3 else frame


def _remove_padding(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Crops a frame to the aspect ratio of `size` (height, width), if this removes only openpi's black padding.

    Any other frame is returned unchanged.
    """
    if has_proportions(frame.shape, size):
        return frame
    scale = max(size[0] / frame.shape[0], size[1] / frame.shape[1])
    height, width = (max(1, int(side / scale)) for side in size)
    top = (frame.shape[0] - height) // 2
    left = (frame.shape[1] - width) // 2
    bars = frame[:top], frame[top + height :], frame[:, :left], frame[:, left + width :]
    return frame if any(bar.any() for bar in bars) else frame[top : top + height, left : left + width]
