"""A job's records behave as the list that they came from, and loader processes do not copy them."""

import copy
import os
import pickle
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, Dataset

from uniperceiver.data.records import Record
from uniperceiver.data.table import RecordTable
from uniperceiver.inputs.members import member
from uniperceiver.tasks.base import TaskData

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")


@dataclass(frozen=True)
class Boxed(Record):
    box: tuple[int, ...] = ()


RECORDS = [
    Record("a.csv, line 2", Path("/photos/caf\udce9.jpg"), 7, ("Un café.", "犬\0"), split="train"),
    Record("a.csv, line 3", Path("b.png"), "007", label="dog"),
    Record("s.tar, sample 1", member("/s.tar", "x/1.jpg", (512, 9)), question="Why?", answers=("so", "so")),
    Record("", id=10**30, texts=("", "b")),
    Boxed("own", box=(1, 2, 3, 4)),
]


def test_a_table_reads_as_its_list():
    table = RecordTable(iter(RECORDS))
    assert len(table) == 5 and list(table) == RECORDS and table == RECORDS and table != RECORDS[::-1]
    assert [table[index] for index in range(-5, 5)] == RECORDS * 2
    ends = (None, -9, -2, 0, 3, 9)
    for rows in (slice(start, stop, step) for start in ends for stop in ends for step in (None, 2, -1)):
        assert table[rows] == RECORDS[rows]
    for index in (5, -6):
        with pytest.raises(IndexError):
            table[index]
    assert (table[2].file.shard, table[2].file.extent, table[4].box) == ("/s.tar", (512, 9), (1, 2, 3, 4))
    assert pickle.loads(pickle.dumps(table)) == copy.deepcopy(table) == RECORDS
    many = [Record(str(index)) for index in range(2500)]
    assert list(RecordTable(many)) == many and not RecordTable([]) and list(RecordTable([])) == []


def test_a_job_keeps_tables():
    job = TaskData(None, RECORDS, test=RECORDS[:1])
    assert all(isinstance(part, RecordTable) for part in (job.train, job.val, job.test))
    assert (job.train, job.val, job.test) == (RECORDS, [], RECORDS[:1])
    assert replace(job, weight=2).train is job.train


def private_bytes():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty"))


class Walk(Dataset):
    """Reads every record in a loader process."""

    def __init__(self, records):
        self.records = records

    def __getitem__(self, _):
        before = private_bytes()
        letters = sum(len(caption) for record in self.records for caption in record.captions)
        is_mapped = isinstance(self.records, RecordTable) and self.records._data.is_shared()
        return letters, private_bytes() - before, is_mapped


def walk(records, method):
    return next(iter(DataLoader(Walk(records), None, sampler=[0], num_workers=1, multiprocessing_context=method)))


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps_rollup"), reason="reads Linux's count of private memory")
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_loader_process_does_not_copy_a_table(method):
    records = [Record(str(row), captions=tuple(f"{row:0299}{n}" for n in range(5))) for row in range(30_000)]
    table = RecordTable(records)
    letters, copied, is_mapped = walk(table, method)
    assert letters == 45_000_000 and copied < letters / 4 and is_mapped == (method == "spawn")
    assert table[-1] == records[-1]
    if method == "fork" and sys.version_info < (3, 13):
        assert walk(records, method)[1] > letters / 2  # The measure does see the copy of a list.
