import asyncio
import io
import mmap
import os

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tailrace_shm import ArenaFullError, ArenaReader, ArenaWriter, offer_descriptor, take_descriptor

PAGE = mmap.PAGESIZE


def pair(pages=64, warm_pages=8):
    writer = ArenaWriter(pages * PAGE, warm_pages * PAGE)
    return writer, ArenaReader(os.dup(writer.descriptor))


def resident(descriptor):
    return os.fstat(descriptor).st_blocks * 512


def hand_over(writer, reader, size, byte):
    offset = writer.reserve(size)
    writer.view(offset, size)[:] = bytes([byte]) * size
    return offset, reader.open_region(offset, size).view(size)


class Arena(RuleBasedStateMachine):
    """Whatever is reserved, trimmed and dropped, kept views never change and free pages go back."""

    def __init__(self):
        super().__init__()
        self.writer, self.reader = pair()
        self.views = {}

    @rule(size=st.integers(1, 20 * PAGE), share=st.floats(0, 1), byte=st.integers(1, 255))
    def write(self, size, share, byte):
        try:
            offset = self.writer.reserve(size)
        except ArenaFullError:
            edges = sorted(self.writer.regions.items())
            ends = [0] + [start + length for start, length in edges]
            starts = [start for start, _ in edges] + [64 * PAGE]
            assert max(start - end for start, end in zip(starts, ends, strict=True)) < size
            return
        used = max(int(size * share), 1)
        self.writer.view(offset, size)[:] = bytes([byte]) * size
        region = self.reader.open_region(offset, size)
        self.writer.shrink(offset, used)
        self.views[offset] = (region.view(used), byte)

    @precondition(lambda self: self.views)
    @rule(data=st.data())
    def drop(self, data):
        offset = data.draw(st.sampled_from(sorted(self.views)))
        del self.views[offset]
        assert self.reader.take_released() == [offset]
        self.writer.free(offset)

    @invariant()
    def views_are_intact_and_memory_is_bounded(self):
        assert all((view == byte).all() for view, byte in self.views.values())
        assert all(offset % PAGE == 0 for offset in self.views)
        assert resident(self.writer.descriptor) <= sum(self.writer.regions.values()) + 8 * PAGE

    def teardown(self):
        self.views.clear()
        for offset in list(self.writer.regions):
            self.writer.free(offset)
        assert self.writer.reserve(64 * PAGE) == 0
        self.writer.close()


TestArena = Arena.TestCase
TestArena.settings = settings(max_examples=60, stateful_step_count=40)


def test_warm_pages_are_used_again():
    writer, _ = pair()
    first, second = writer.reserve(4 * PAGE), writer.reserve(4 * PAGE)
    writer.free(second)
    assert writer.reserve(3 * PAGE) == second != first


@pytest.mark.parametrize(
    "derive", [torch.Tensor.numpy, torch.Tensor.detach, lambda t: t[3:], torch.Tensor.untyped_storage]
)
def test_a_region_is_free_only_when_its_last_view_is_gone(derive):
    writer, reader = pair()
    offset, view = hand_over(writer, reader, 64, 1)
    derived = derive(torch.frombuffer(view, dtype=torch.float32))
    del view
    assert reader.take_released() == []
    del derived
    assert reader.take_released() == [offset]


def test_saving_a_tensor_writes_only_its_own_bytes():
    _, view = hand_over(*pair(pages=10_000), 400, 1)
    torch.save(torch.frombuffer(view, dtype=torch.float32), saved := io.BytesIO())
    assert saved.tell() < 4000


def test_after_closing_only_kept_views_hold_memory():
    writer, reader = pair()
    probe = os.dup(writer.descriptor)
    _, kept = hand_over(writer, reader, 2 * PAGE, 7)
    hand_over(writer, reader, 5 * PAGE, 8)
    writer.close(), reader.close()
    assert resident(probe) == 2 * PAGE and (kept == 7).all()
    del kept
    assert resident(probe) == 0
    os.close(probe)


def test_the_arena_cannot_be_shrunk():
    with pytest.raises(PermissionError):
        os.ftruncate(pair()[0].descriptor, 0)


@pytest.mark.parametrize(("offset", "size"), [(1, 4), (-PAGE, 4), (0, 65 * PAGE), (64 * PAGE, 1), (PAGE, -1)])
def test_a_reference_outside_the_arena_is_refused(offset, size):
    with pytest.raises(ValueError, match="no region"):
        pair()[1].open_region(offset, size)


def test_the_descriptor_goes_only_to_a_holder_of_the_key():
    writer, _ = pair()

    async def main():
        async with offer_descriptor(writer.descriptor, b"key") as name:
            with pytest.raises(PermissionError):
                await asyncio.to_thread(take_descriptor, name, b"guess")
            descriptor = await asyncio.to_thread(take_descriptor, name, b"key")
        assert take_descriptor(name, b"key") is None
        return descriptor

    descriptor = asyncio.run(main())
    assert os.path.sameopenfile(descriptor, writer.descriptor) and not os.get_inheritable(descriptor)
    os.close(descriptor)
