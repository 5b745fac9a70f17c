"""LIBERO-Plus's seven kinds of shift, on the tabletop. No demonstration has any. Scores depend on every number here."""

import colorsys
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter

from objdream.sim.tabletop.world import DESTINATIONS, HAND_START, OBJECTS, ROOM_M, TABLE, Tabletop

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


def camera(world: Tabletop, rng: Rng) -> None:
    """The external camera circles by 5 to 15 degrees, rises or falls by 8, backs off by a quarter, and aims 2 off."""
    own = world.model.camera("front")
    back = _axes(own.quat)[2]
    distance = own.pos[2] / back[2]
    aim = own.pos - distance * back
    azimuth = np.radians(rng.choice([-1, 1]) * rng.uniform(5, 15))
    tilt = np.arccos(back[2]) + np.radians(rng.uniform(-8, 8))
    own.pos = aim + distance * rng.uniform(1, 1.25) * _axes(_facing(azimuth, tilt))[2]
    own.quat = _facing(*(np.array([azimuth, tilt]) + np.radians(rng.uniform(-2, 2, 2))))


def _facing(azimuth: float, tilt: float) -> np.ndarray:
    """The quaternion of a camera that looks down, tilts about x and then turns about z."""
    (c, d), (s, t) = np.cos([azimuth / 2, tilt / 2]), np.sin([azimuth / 2, tilt / 2])
    return np.array([c * d, c * t, s * t, s * d])


def _axes(quaternion: np.ndarray) -> np.ndarray:
    """A row for each of a frame's axes."""
    w, vector = quaternion[0], quaternion[1:]
    return np.eye(3) + 2 * np.cross(vector, np.cross(vector, np.eye(3)) + w * np.eye(3))


def robot(world: Tabletop, rng: Rng) -> None:
    """The hand starts 2 to 6 cm outside the box in which demonstrations start, and never lower than it."""
    wide, near = (HAND_START + margin * np.array([[-1, -1, 0], [1, 1, 1]]) for margin in (0.06, 0.02))
    while ((place := rng.uniform(*wide)).clip(*near) == place).all():
        pass
    world.data.qpos[:3] = place


def layout(world: Tabletop, rng: Rng) -> None:
    """The target moves up to 2 cm outside the usual area, and three more things join the table."""
    places, target = world.places, world.task.target
    del places[target]
    spare = [
        [name for name in rng.permutation(names) if name not in (*places, target)] for names in (DESTINATIONS, OBJECTS)
    ]
    for name in [target, *spare[0], *spare[1][:2]]:
        tried = rng.uniform(-TABLE - 0.02, TABLE + 0.02, (2000, 2))
        tried = tried[(np.abs(tried) > TABLE).any(1)] if name == target else tried
        gaps = np.min([np.linalg.norm(tried - at, axis=1) - ROOM_M[other] for other, at in places.items()], axis=0)
        places[str(name)] = tried[np.minimum(gaps, ROOM_M[name]).argmax()]  # the first that is free, or the freest


def light(world: Tabletop, rng: Rng) -> None:
    """0.5 to 1.3 times as bright, tinted by 15%, from 35 degrees up or more, and half the time with shadows."""
    gain, model = rng.uniform(0.5, 1.3) * rng.uniform(0.85, 1.15, 3), world.model
    for colours in (model.light_diffuse, model.vis.headlight.ambient, model.vis.headlight.diffuse):
        colours *= gain
    model.light_dir[0] = -_axes(_facing(rng.uniform(0, 2 * np.pi), np.radians(rng.uniform(0, 55))))[2]
    model.light_castshadow[0] = rng.random() < 0.5


def background(world: Tabletop, rng: Rng) -> None:
    """The table takes one of four patterns, at any of a range of sizes, in any hue that is at most 40% saturated."""
    table = world.model.geom("table")
    table.matid = material = rng.integers(world.model.nmat)
    world.model.mat_texrepeat[material] = rng.uniform(12, 50)
    table.rgba[:3] = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0, 0.4), rng.uniform(0.35, 0.85))


def reworded(target: str, destination: str, rng: Rng) -> tuple[str, list[str]]:
    """One of six other sentences, in which a third of the nouns are synonyms, with the two phrases that it uses."""
    phrases = [
        f"{colour} {SYNONYMS[noun] if rng.random() < 1 / 3 else noun}"
        for colour, noun in map(str.split, (target, destination))
    ]
    return WORDINGS[rng.integers(len(WORDINGS))].format(*phrases), phrases


def corruption(rng: Rng) -> Corruption:
    """Of the external view, by one of LIBERO-Plus's five kinds of sensor noise, from weak to strong."""
    kind, strength, angle = rng.integers(5), rng.random(), rng.uniform(0, np.pi)
    cloud = Image.fromarray(rng.random((5, 5), np.float32))

    def gaussian_blur(frame: np.ndarray, radius: float = 0.8 + 0.8 * strength) -> np.ndarray:
        return np.asarray(Image.fromarray(frame).filter(ImageFilter.GaussianBlur(radius)))

    def motion_blur(frame: np.ndarray) -> np.ndarray:
        steps = np.linspace(-0.5, 0.5, 7)[:, None] * (3 + 4 * strength) * [np.sin(angle), np.cos(angle)]
        return np.mean([_moved(frame, step[:, None, None]) for step in steps], axis=0)

    def zoom_blur(frame: np.ndarray) -> np.ndarray:
        outward = np.indices(frame.shape[:2]) - np.array(frame.shape[:2])[:, None, None] / 2
        return np.mean([_moved(frame, -zoom * outward) for zoom in np.linspace(0, 0.03 + 0.05 * strength, 5)], axis=0)

    def fog(frame: np.ndarray) -> np.ndarray:
        thickness = (0.3 + 0.3 * strength) * np.asarray(cloud.resize(frame.shape[1::-1])).clip(0, 1)[..., None]
        return frame + thickness * (255.0 - frame)

    def glass_blur(frame: np.ndarray) -> np.ndarray:
        return gaussian_blur(_moved(frame, (1 + strength) * rng.uniform(-1, 1, (2, *frame.shape[:2]))), 0.6)

    corrupt = (gaussian_blur, motion_blur, zoom_blur, fog, glass_blur)[kind]
    return lambda frame: corrupt(frame).round().astype(np.uint8)


def _moved(frame: np.ndarray, by: np.ndarray) -> np.ndarray:
    """Each pixel taken from `by` [2, H, W] rows and columns away."""
    rows, columns = (np.indices(frame.shape[:2]) + by).round().astype(int)
    return frame[rows.clip(0, frame.shape[0] - 1), columns.clip(0, frame.shape[1] - 1)]


CHANGES = {change.__name__: change for change in (camera, robot, layout, light, background)}
