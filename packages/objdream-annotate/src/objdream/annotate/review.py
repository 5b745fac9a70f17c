"""The review page's server. It listens on this machine alone, and answers only at an address with a secret in it."""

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

from objdream.annotate.prompts import fits
from objdream.core.config.overrides import validate
from objdream.core.config.schema import Strict
from objdream.core.data.video import video_writer
from objdream.core.errors import ObjDreamError
from objdream.core.storage.annotation_status import AnnotationStatus, Box, DrawnBox, Quality, Review
from objdream.core.storage.annotations import load_annotations
from objdream.core.storage.run import Run

PAGE_FILES = {"": "text/html", "review.js": "text/javascript", "review.css": "text/css"}
POLICY = "default-src 'self'; media-src blob:; img-src data:; frame-ancestors 'none'"
MAX_REQUEST_BYTES = 4096


class ReviewAction(Strict):
    action: Literal["accept", "doubt", "exclude", "include", "draw", "erase"]
    episode: int
    track: int
    frame: int = 0
    box: Box | None = None


class Reviewer:
    """What the page shows and changes."""

    def __init__(self, run: Run) -> None:
        self.run, self.annotations, self.lock = run, load_annotations(run.folder), threading.Lock()
        if not Quality.load(run.folder).episodes:
            raise ObjDreamError(f"the tracks in {run.folder} have not been scored: run `objdream annotate` first")
        dataset = run.open_dataset()
        self.fps, self.episodes = dataset.fps, {episode.index: episode for episode in dataset}
        self.video = lru_cache(8)(self._video)

    def tracks(self) -> dict[str, Any]:
        """Worst first."""
        status, rows = AnnotationStatus(self.run.folder), []
        accepted, excluded = set(status.review.accepted), set(status.review.excluded)
        for index in status.quality.episodes.keys() & self.episodes.keys():
            drawn = [each for each in status.review.boxes if each.episode == index]
            for n, track in enumerate(status.quality.episodes[index]):
                state = {
                    "accepted": track.key in accepted,
                    "excluded": index in excluded,
                    "flagged": n in status.flagged(index),
                }
                boxes = [each.model_dump(include={"frame", "box"}) for each in drawn if each.track == n]
                place = {"episode": index, "track": n, "instruction": self.episodes[index].instruction}
                rows.append(track.model_dump() | place | state | {"boxes": boxes})
        rows.sort(key=lambda row: (row["score"], row["episode"], row["track"]))
        return {"tracks": rows, "fps": self.fps, "faults": list(status.quality.faults.values())}

    def masks(self, index: int) -> dict[str, Any]:
        annotation = self.annotations[index]
        parts = {name: getattr(annotation, name).tolist() for name in ("edges", "offsets", "labelled")}
        return parts | {"size": annotation.size, "phrases": annotation.phrases}

    def _video(self, index: int) -> bytes:
        """Made anew, since a dataset's own may be AV1, shared with other episodes, upside down, or no video at all."""
        episode, camera = self.episodes[index], self.annotations[index].camera
        with tempfile.TemporaryDirectory() as folder:
            with video_writer(path := Path(folder) / "episode.mp4", self.fps, episode.image_size(camera)) as write:
                for frame in episode.stream(camera):
                    write(frame)
            return path.read_bytes()

    def decide(self, decision: ReviewAction) -> None:
        with self.lock:
            status, index = AnnotationStatus(self.run.folder), decision.episode
            review, tracks = status.review, status.quality.episodes.get(index, [])
            if not 0 <= decision.track < len(tracks):
                raise ObjDreamError(f"episode {index} has no track {decision.track}: reload the page")
            track = tracks[decision.track]
            accepted, excluded, boxes = set(review.accepted), set(review.excluded), review.boxes
            match decision.action:
                case "accept":
                    accepted.add(track.key)
                case "doubt":
                    accepted.discard(track.key)
                case "exclude":
                    excluded.add(index)
                case "include":
                    excluded.discard(index)
                case "draw" | "erase":  # both take away the track's boxes from that frame on
                    own = index, decision.track
                    boxes = [each for each in boxes if (each.episode, each.track) != own or each.frame < decision.frame]
                    boxes += [self._drawn(decision, track.phrase)] if decision.action == "draw" else []
            Review(accepted=sorted(accepted), excluded=sorted(excluded), boxes=boxes).save(self.run.folder)

    def _drawn(self, decision: ReviewAction, phrase: str) -> DrawnBox:
        annotation = self.annotations[decision.episode]
        if not (
            decision.box and fits(decision.box, annotation.size) and 0 <= decision.frame < len(annotation.labelled)
        ):
            raise ObjDreamError("a box must lie within a frame of the episode, and be over a pixel wide and high")
        return DrawnBox(phrase=phrase, **decision.model_dump(exclude={"action"}))


class ReviewServer(ThreadingHTTPServer):
    def __init__(self, run: Run, port: int = 0) -> None:
        self.reviewer, self.secret = Reviewer(run), secrets.token_urlsafe(16)
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/{self.secret}/"


class _Handler(BaseHTTPRequestHandler):
    server: ReviewServer
    timeout = 30

    def do_GET(self) -> None:
        secret, _, name = self.path.removeprefix("/").partition("/")
        try:
            is_known = secrets.compare_digest(secret.encode(), self.server.secret.encode())
            status, (kind, content) = HTTPStatus.OK, self._content(name if is_known else "?")
        except LookupError:
            status, kind, content = (
                HTTPStatus.NOT_FOUND,
                "text/plain",
                b"Open the address that `objdream review` printed.",
            )
        except (ObjDreamError, OSError) as error:
            status, kind, content = HTTPStatus.BAD_REQUEST, "text/plain", str(error).encode()
        self.send_response(status)
        headers = {
            "Content-Type": f"{kind}; charset=utf-8",
            "Content-Length": str(len(content)),
            "Cache-Control": "no-store",
        }
        for key, value in (headers | {"Content-Security-Policy": POLICY, "X-Content-Type-Options": "nosniff"}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def _content(self, name: str) -> tuple[str, bytes]:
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
            if not 0 <= (length := int(self.headers["Content-Length"] or 0)) <= MAX_REQUEST_BYTES:
                raise ValueError(f"it is over {MAX_REQUEST_BYTES} bytes")
            values = json.loads(self.rfile.read(length))
        except (ValueError, RecursionError) as error:
            raise ObjDreamError(f"the request is no decision: {error}") from None
        return validate(ReviewAction, values, "the request")

    def log_message(self, *_: Any, **__: Any) -> None:
        """The page shows its own errors."""
