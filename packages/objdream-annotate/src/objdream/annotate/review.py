"""The web server of the review page. It listens only on 127.0.0.1, and answers only URLs that contain its secret."""

import json
import re
import secrets
import tempfile
import threading
from functools import lru_cache
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Literal

from objdream.annotate.prompts import box_fits
from objdream.core.config.overrides import validate
from objdream.core.config.schema import Strict
from objdream.core.data.video import video_writer
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.storage.annotation_status import AnnotationStatus, Box, Quality, Review
from objdream.core.storage.annotations import load_annotations
from objdream.core.storage.review import PlacedBox as DrawnBox
from objdream.core.storage.run import Run

PAGE_FILES = {"": "text/html", "review.js": "text/javascript", "review.css": "text/css"}
CONTENT_SECURITY_POLICY = "default-src 'self'; media-src blob:; img-src data:; frame-ancestors 'none'"
MAX_REQUEST_BYTES = 4096


class ReviewAction(Strict):
    """One decision that the user makes on the review page.

    "accept" trusts a track whatever its score, and "doubt" undoes that. "exclude" removes an episode from training,
    and "include" undoes that. "erase" removes a track's drawn boxes from `frame` on, and "draw" replaces them by `box`.
    """

    action: Literal["accept", "doubt", "exclude", "include", "draw", "erase"]
    episode: int
    track: int
    frame: int = 0
    box: Box | None = None


class Reviewer:
    """The logic behind the review page, which lists a run's tracks, serves videos and masks, and saves decisions."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.annotations = load_annotations(run.folder)
        self.lock = threading.Lock()
        if not Quality.load(run.folder).episodes:
            raise ObjDreamError(
                f"the tracks in {run.folder} have not been scored: run `objdream annotate` first", ErrorCode.NOT_FOUND
            )
        dataset = run.open_dataset()
        self.fps = dataset.fps
        self.episodes = {episode.index: episode for episode in dataset}
        self.video = lru_cache(8)(self._encode_video)

    def tracks(self) -> dict[str, Any]:
        """Returns every track with its score and review state as JSON values, with the lowest score first."""
        status = AnnotationStatus(self.run.folder)
        accepted = set(status.review.accepted)
        excluded = set(status.review.excluded)
        rows = []
        for index in status.quality.episodes.keys() & self.episodes.keys():
            drawn = [box for box in status.review.boxes if box.episode == index]
            for n, track in enumerate(status.quality.episodes[index]):
                details = {
                    "episode": index,
                    "track": n,
                    "instruction": self.episodes[index].instruction,
                    "accepted": track.key in accepted,
                    "excluded": index in excluded,
                    "flagged": n in status.flagged(index),
                    "boxes": [box.model_dump(include={"frame", "box"}) for box in drawn if box.track == n],
                }
                rows.append(track.model_dump() | details)
        rows.sort(key=lambda row: (row["score"], row["episode"], row["track"]))
        return {"tracks": rows, "fps": self.fps, "faults": list(status.quality.faults.values())}

    def masks(self, index: int) -> dict[str, Any]:
        """Returns the run-length encoded masks of the episode with this `index`, as JSON values."""
        annotation = self.annotations[index]
        parts = {name: getattr(annotation, name).tolist() for name in ("edges", "offsets", "labelled")}
        return parts | {"size": annotation.size, "phrases": annotation.phrases}

    def _encode_video(self, index: int) -> bytes:
        """Encodes an episode as an MP4 file for the browser.

        The dataset's file cannot be sent as it is. It may be AV1, hold several episodes, be upside down, or not be a
        video at all.
        """
        episode = self.episodes[index]
        camera = self.annotations[index].camera
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "episode.mp4"
            with video_writer(path, self.fps, episode.image_size(camera)) as write:
                for frame in episode.stream(camera):
                    write(frame)
            return path.read_bytes()

    def decide(self, decision: ReviewAction) -> None:
        """Applies one decision, and saves it in the run's `review.json`."""
        with self.lock:
            status = AnnotationStatus(self.run.folder)
            index = decision.episode
            tracks = status.quality.episodes.get(index, [])
            if not 0 <= decision.track < len(tracks):
                raise ObjDreamError(
                    f"episode {index} has no track {decision.track}: reload the page", ErrorCode.INVALID_REQUEST
                )
            track = tracks[decision.track]
            accepted = set(status.review.accepted)
            excluded = set(status.review.excluded)
            boxes = status.review.boxes
            match decision.action:
                case "accept":
                    accepted.add(track.key)
                case "doubt":
                    accepted.discard(track.key)
                case "exclude":
                    excluded.add(index)
                case "include":
                    excluded.discard(index)
                case "draw" | "erase":  # Both remove the track's drawn boxes from that frame on.
                    target = index, decision.track
                    boxes = [box for box in boxes if (box.episode, box.track) != target or box.frame < decision.frame]
                    if decision.action == "draw":
                        boxes.append(self._drawn_box(decision, track.phrase))
            Review(accepted=sorted(accepted), excluded=sorted(excluded), boxes=boxes).save(self.run.folder)

    def _drawn_box(self, decision: ReviewAction, phrase: str) -> DrawnBox:
        annotation = self.annotations[decision.episode]
        is_in_episode = 0 <= decision.frame < len(annotation.labelled)
        if not (decision.box and box_fits(decision.box, annotation.size) and is_in_episode):
            raise ObjDreamError(
                "a box must lie within a frame of the episode, and be more than one pixel wide and high",
                ErrorCode.INVALID_REQUEST,
            )
        return DrawnBox(phrase=phrase, **decision.model_dump(exclude={"action"}))


class ReviewServer(ThreadingHTTPServer):
    """The HTTP server of the review page. With port 0, the system chooses a free port."""

    def __init__(self, run: Run, port: int = 0) -> None:
        self.reviewer = Reviewer(run)
        self.secret = secrets.token_urlsafe(16)
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/{self.secret}/"


class _Handler(BaseHTTPRequestHandler):
    """The handler of one HTTP request from the review page."""

    server: ReviewServer
    timeout = 30

    def do_GET(self) -> None:
        secret, _, name = self.path.removeprefix("/").partition("/")
        try:
            if not secrets.compare_digest(secret.encode(), self.server.secret.encode()):
                raise LookupError(self.path)
            content_type, content = self._content(name)
        except LookupError:
            self._respond(HTTPStatus.NOT_FOUND, "text/plain", b"Open the address that `objdream review` printed.")
        except (ObjDreamError, OSError) as error:
            self._respond(HTTPStatus.BAD_REQUEST, "text/plain", str(error).encode())
        else:
            self._respond(HTTPStatus.OK, content_type, content)

    do_POST = do_GET

    def _respond(self, status: HTTPStatus, content_type: str, content: bytes) -> None:
        self.send_response(status)
        headers = {
            "Content-Type": f"{content_type}; charset=utf-8",
            "Content-Length": str(len(content)),
            "Cache-Control": "no-store",
            "Content-Security-Policy": CONTENT_SECURITY_POLICY,
            "X-Content-Type-Options": "nosniff",
        }
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content)

    def _content(self, name: str) -> tuple[str, bytes]:
        """Handles the request for the resource `name`, and returns the reply's content type and body.

        A POST to `tracks` first applies and saves the decision in the request's body. An unknown name or episode raises
        a `LookupError`.
        """
        reviewer = self.server.reviewer
        if name == "tracks":
            if self.command == "POST":
                reviewer.decide(self._decision())
            return "application/json", json.dumps(reviewer.tracks()).encode()
        if match := re.fullmatch(r"(\d{1,18})\.(mp4|json)", name):
            if match[2] == "mp4":
                return "video/mp4", reviewer.video(int(match[1]))
            return "application/json", json.dumps(reviewer.masks(int(match[1]))).encode()
        return PAGE_FILES[name], (Path(__file__).parent / "page" / (name or "review.html")).read_bytes()

    def _decision(self) -> ReviewAction:
        try:
            length = int(self.headers["Content-Length"] or 0)
            if not 0 <= length <= MAX_REQUEST_BYTES:
                raise ValueError(f"its Content-Length is negative or over {MAX_REQUEST_BYTES} bytes")
            values = json.loads(self.rfile.read(length))
        except (ValueError, RecursionError) as error:
            raise ObjDreamError(f"the request is not a valid decision: {error}", ErrorCode.INVALID_REQUEST) from None
        return validate(ReviewAction, values, "the request", ErrorCode.INVALID_REQUEST)

    def log_message(self, *_: Any, **__: Any) -> None:
        """Turns off the request log, because the page itself shows any error."""
