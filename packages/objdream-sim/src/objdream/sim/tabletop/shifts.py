"""The seven distribution shifts of LIBERO-Plus, applied to the tabletop.

No demonstration contains a shift. Changing any number here makes scores incomparable with earlier ones.
"""

import colorsys
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter

from objdream.sim.tabletop.simulator import CLEARANCE_M, DESTINATIONS, HAND_START, OBJECTS, TABLE_HALF_SIZE, Tabletop

Rng = np.random.Generator
Corruption = Callable[[np.ndarray], np.ndarray]

# The model's arrays that a shift may alter.
ALTERED = ("cam_pos", "cam_quat", "light_dir", "light_diffuse", "light_castshadow", "geom_matid", "geom_rgba")
ALTERED_HEADLIGHT = ("ambient", "diffuse")
WORDINGS = (
    "pick up the {} and place it on the {}",
    "move the {} over to the {}",
    "could you set the {} down on the {}, please?",
    "the {} belongs on the {}",
    "I am tidying up, so make sure that the {} ends up on the {}",
    "on the {1}, place the {0}",
)
SYNONYMS = {"cube": "block", "ball": "sphere", "cylinder": "can", "plate": "dish", "tray": "platter"}


def camera(simulator: Tabletop, rng: Rng) -> None:
    """Moves the external camera around the point that it looks at.

    The camera circles by 5 to 15 degrees, rises or falls by up to 8 degrees, backs away by up to a quarter of its
    distance, and aims up to 2 degrees off.
    """
    front = simulator.model.camera("front")
    back = _axes(front.quat)[2]
    distance = front.pos[2] / back[2]
    aim = front.pos - distance * back
    azimuth = np.radians(rng.choice([-1, 1]) * rng.uniform(5, 15))
    tilt = np.arccos(back[2]) + np.radians(rng.uniform(-8, 8))
    front.pos = aim + distance * rng.uniform(1, 1.25) * _axes(_facing(azimuth, tilt))[2]
    front.quat = _facing(*(np.array([azimuth, tilt]) + np.radians(rng.uniform(-2, 2, 2))))


def _facing(azimuth: float, tilt: float) -> np.ndarray:
    """Returns the quaternion of a camera that starts looking down, tilts about x, and then turns about z."""
    cos_turn, cos_tilt = np.cos([azimuth / 2, tilt / 2])
    sin_turn, sin_tilt = np.sin([azimuth / 2, tilt / 2])
    return np.array([cos_turn * cos_tilt, cos_turn * sin_tilt, sin_turn * sin_tilt, sin_turn * cos_tilt])


def _axes(quaternion: np.ndarray) -> np.ndarray:
    """Returns the x, y and z axes of a rotated coordinate frame, as the rows of a [3, 3] array."""
    w = quaternion[0]
    vector = quaternion[1:]
    return np.eye(3) + 2 * np.cross(vector, np.cross(vector, np.eye(3)) + w * np.eye(3))


def robot(simulator: Tabletop, rng: Rng) -> None:
    """Starts the hand 2 to 6 cm outside the box in which demonstrations start, but never below that box."""
    wide, near = (HAND_START + margin * np.array([[-1, -1, 0], [1, 1, 1]]) for margin in (0.06, 0.02))
    place = rng.uniform(*wide)
    while (place.clip(*near) == place).all():
        place = rng.uniform(*wide)
    simulator.data.qpos[:3] = place


def layout(simulator: Tabletop, rng: Rng) -> None:
    """Moves the target up to 2 cm outside the usual area, and adds three more objects to the table."""
    places = simulator.places
    target = simulator.task.target
    del places[target]
    spare = [
        [name for name in rng.permutation(names) if name not in (*places, target)] for names in (DESTINATIONS, OBJECTS)
    ]
    for name in [target, *spare[0], *spare[1][:2]]:
        candidates = rng.uniform(-TABLE_HALF_SIZE - 0.02, TABLE_HALF_SIZE + 0.02, (2000, 2))
        candidates = candidates[(np.abs(candidates) > TABLE_HALF_SIZE).any(1)] if name == target else candidates
        gaps = np.min(
            [np.linalg.norm(candidates - xy, axis=1) - CLEARANCE_M[other] for other, xy in places.items()], axis=0
        )
        # This takes the first candidate that has enough room, or else the one that has the most.
        places[str(name)] = candidates[np.minimum(gaps, CLEARANCE_M[name]).argmax()]


def light(simulator: Tabletop, rng: Rng) -> None:
    """Multiplies the light's brightness by a factor from 0.5 to 1.3, and tints the light by up to 15%.

    The light comes from any side, at least 35 degrees above the horizon. It casts shadows in half of the scenes.
    """
    gain = rng.uniform(0.5, 1.3) * rng.uniform(0.85, 1.15, 3)
    model = simulator.model
    for colours in (model.light_diffuse, model.vis.headlight.ambient, model.vis.headlight.diffuse):
        colours *= gain
    model.light_dir[0] = -_axes(_facing(rng.uniform(0, 2 * np.pi), np.radians(rng.uniform(0, 55))))[2]
    model.light_castshadow[0] = rng.random() < 0.5


def background(simulator: Tabletop, rng: Rng) -> None:
    """Gives the table one of four patterns, at a random scale, in a random hue that is at most 40% saturated."""
    table = simulator.model.geom("table")
    material = rng.integers(simulator.model.nmat)
    table.matid = material
    simulator.model.mat_texrepeat[material] = rng.uniform(12, 50)
    table.rgba[:3] = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0, 0.4), rng.uniform(0.35, 0.85))


def reworded(target: str, destination: str, rng: Rng) -> tuple[str, list[str]]:
    """Returns one of six other instructions, and the two phrases in it. A third of the nouns become synonyms."""
    phrases = [
        f"{colour} {SYNONYMS[noun] if rng.random() < 1 / 3 else noun}"
        for colour, noun in map(str.split, (target, destination))
    ]
    return WORDINGS[rng.integers(len(WORDINGS))].format(*phrases), phrases


def corruption(rng: Rng) -> Corruption:
    """Returns a function that adds one of LIBERO-Plus's five kinds of sensor noise to an image."""
    kind = rng.integers(5)
    strength = rng.random()
    angle = rng.uniform(0, np.pi)
    cloud = Image.fromarray(rng.random((5, 5), np.float32))

    def gaussian_blur(frame: np.ndarray, radius: float = 0.8 + 0.8 * strength) -> np.ndarray:
        return np.asarray(Image.fromarray(frame).filter(ImageFilter.GaussianBlur(radius)))

    def motion_blur(frame: np.ndarray) -> np.ndarray:
        steps = np.linspace(-0.5, 0.5, 7)[:, None] * (3 + 4 * strength) * [np.sin(angle), np.cos(angle)]
        return np.mean([_displace(frame, step[:, None, None]) for step in steps], axis=0)

    def zoom_blur(frame: np.ndarray) -> np.ndarray:
        outward = np.indices(frame.shape[:2]) - np.array(frame.shape[:2])[:, None, None] / 2
        return np.mean(
            [_displace(frame, -zoom * outward) for zoom in np.linspace(0, 0.03 + 0.05 * strength, 5)], axis=0
        )

    def fog(frame: np.ndarray) -> np.ndarray:
        thickness = (0.3 + 0.3 * strength) * np.asarray(cloud.resize(frame.shape[1::-1])).clip(0, 1)[..., None]
        return frame + thickness * (255.0 - frame)

    def glass_blur(frame: np.ndarray) -> np.ndarray:
        return gaussian_blur(_displace(frame, (1 + strength) * rng.uniform(-1, 1, (2, *frame.shape[:2]))), 0.6)

    corrupt = (gaussian_blur, motion_blur, zoom_blur, fog, glass_blur)[kind]
    return lambda frame: corrupt(frame).round().astype(np.uint8)


def _displace(frame: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Returns an image in which each pixel is read from `offsets` [2, H, W] rows and columns away."""
    rows, columns = (np.indices(frame.shape[:2]) + offsets).round().astype(int)
    return frame[rows.clip(0, frame.shape[0] - 1), columns.clip(0, frame.shape[1] - 1)]


CHANGES = {change.__name__: change for change in (camera, robot, layout, light, background)}
