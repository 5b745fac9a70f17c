import av
from hypothesis import given
from hypothesis import strategies as st

from objdream.core import open_dataset
from objdream.core.storage.records import EpisodeEntry, EpisodeRecord
from tests.support import write_lerobot, write_video


def record(names):
    """Returns a record whose episodes are numbered by their positions, as they are after a deletion."""
    hashes = dict.fromkeys(("meaning", "videos", "view", "masks", "tracks"), "")
    entries = {
        str(name): EpisodeEntry(index=index, frames=5, video=str(name), objects=[], is_tracked=name % 3 == 0, **hashes)
        for index, name in enumerate(names)
    }
    return EpisodeRecord(episodes=entries)


@given(st.lists(st.integers(1, 30), min_size=2, max_size=5), st.sampled_from([None, 0, 0.25]), st.data())
def test_episodes_keep_their_side_as_a_dataset_grows_and_is_renumbered(batches, fraction, data):
    total = batches[0]
    names = list(range(total))
    earlier = record(names).split(fraction)
    for count in batches[1:]:
        names.remove(dropped := data.draw(st.sampled_from(names)))
        names += range(total, total + count)
        total += count
        later = record(names).split(fraction, [earlier])
        assert all(
            later.episodes.get(name, entry).held_out == entry.held_out for name, entry in earlier.episodes.items()
        )
        changes = later.changes_since(earlier)
        assert [entry.video for entry in changes.lost] == [str(dropped)] * (str(dropped) in earlier.trained)
        assert len(changes.added) >= count / 2 and not (fraction == 0 and later.held_out)
        earlier = later


def test_appending_to_a_shared_video_changes_no_other_episodes_fingerprint(tmp_path):
    def fingerprints(root):
        return [episode.fingerprint(episode.cameras[0]) for episode in open_dataset(root)]

    video = "videos/observation.images.top/chunk-000/file-000.mp4"
    before = write_lerobot(tmp_path / "before", "v3.0", {0: 8, 1: 8})
    after = write_lerobot(tmp_path / "after", "v3.0", {0: 8, 1: 8, 2: 8})
    write_video(tmp_path / "new.mp4", range(16, 24))
    # LeRobot joins the files with FFmpeg's concat demuxer, which puts codec parameters into the keyframes.
    (tmp_path / "list").write_text(f"ffconcat version 1.0\nfile '{before / video}'\nfile '{tmp_path / 'new.mp4'}'\n")
    with (
        av.open(tmp_path / "list", format="concat", options={"safe": "0"}) as source,
        av.open(after / video, "w") as out,
    ):
        stream = out.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.dts is not None):
            packet.stream = stream
            out.mux(packet)
    earlier = fingerprints(before)
    assert fingerprints(after)[:2] == earlier and len(set(fingerprints(after))) == 3
    write_video(before / video, [*range(8), *range(108, 116)])
    assert fingerprints(before)[1] != earlier[1]
