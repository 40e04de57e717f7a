import numpy as np
import pytest
from paddle.io import BatchSampler, DataLoader, DistributedBatchSampler, WeightedRandomSampler

from ppfleetx import log
from ppfleetx.data import GPTBatchSampler, Loader
from ppfleetx.data.loading.sampler import Sampler
from ppfleetx.distributed import startup
from ppfleetx.errors import DataError
from tests.support.feeding import Counting, Numbers, feed_config, field, flat, read
from tests.support.ranks import run_ranks


def summary(batches):
    """Each global batch as (samples, ends_epoch, slots, this rank's real micro-batches)."""
    return [
        (
            batch.samples,
            batch.ends_epoch,
            len(batch.micro_batches),
            [(m.index, list(m.sample_ids), *(x.tolist() for x in m.batch)) for m in batch.micro_batches if m.samples],
        )
        for batch in batches
    ]


def joined(ranks):
    """All ranks' summaries as one process would have them. Ranks must agree on all but their own micro-batches."""
    batches = list(zip(*ranks, strict=True))
    assert all(len({part[:3] for part in batch}) == 1 for batch in batches)
    return [(*batch[0][:2], sorted(flat(part[3] for part in batch))) for batch in batches]


def shared_data():
    config = feed_config(12, 2)
    startup.start(config)
    local = config.Global.local_batch_size
    cases = {}
    for length in (1, 7, 29):
        data = Numbers(length)
        sampler = BatchSampler(sampler=WeightedRandomSampler(np.ones(length), length), batch_size=2)
        for kind, loader in {
            "ours": Loader(data, Sampler(shuffle=True)),
            "padded": DataLoader(data, batch_sampler=DistributedBatchSampler(data, local, shuffle=True)),
            "gpt": DataLoader(data, batch_sampler=GPTBatchSampler(data, local)),
            "local": DataLoader(data, batch_size=local, shuffle=True, num_workers=length == 29),
            "global": DataLoader(data, batch_size=12),
            "weighted": DataLoader(data, batch_sampler=sampler),
        }.items():
            cases[kind, length] = summary(read(loader, config, epochs=2, training=length == 29))
    return cases


@pytest.mark.parametrize("nproc", [2, 3])
def test_any_number_of_ranks_reads_what_one_process_does(nproc):
    (alone,), ranks = run_ranks(shared_data, 1), run_ranks(shared_data, nproc)
    for case, expected in alone.items():
        assert joined([rank[case] for rank in ranks]) == joined([expected]), case
        if case[0] != "weighted":
            ids = flat(micro[1] for batch in expected for micro in batch[3])
            assert sorted(ids) == sorted(2 * list(range(case[1])))


def own_data():
    config = feed_config(4, 2)
    rank = startup.start(config).data.rank
    values = range(100 * rank, 100 * rank + (10, 6)[rank])
    loaders = {
        "list": [[np.array(values[at : at + 2])] for at in range(0, len(values), 2)],
        "stream": DataLoader(Counting(values), batch_size=2),
        "divided dataset": DataLoader(Numbers(len(values), values[0]), batch_size=2),
        "own sampler": DataLoader(Numbers(200), batch_sampler=BatchSampler(sampler=list(values), batch_size=2)),
    }
    results = {}
    for kind, loader in loaders.items():
        whole = read(loader, config, epochs=2)
        assert summary(read(loader, config, position=whole[3].position, epochs=2)) == summary(whole[4:])
        results[kind] = summary(read(loader, config, training=False))
    for kind, loader in {
        "empty list": [[np.array([1, 2])]] * rank,
        "empty dataset": DataLoader(Numbers(2 * rank, 1), batch_size=2),
    }.items():
        (batch,) = read(loader, config)
        results[kind] = batch.samples, [(micro.samples, micro.batch[0].tolist()) for micro in batch.micro_batches]
    results["quiet"] = set(log._noticed)
    read([[np.arange(2)]], config)
    results["identical"] = set(log._noticed)

    config = feed_config(2, Distributed={"mp_degree": 2})
    startup.start(config)
    results["replicated"] = field(read(DataLoader(Counting(range(4)), batch_size=2), config), 1)
    with pytest.raises(DataError, match="parts of one model read different data"):
        read(loaders["list"], config)
    return results


def test_ranks_with_data_of_their_own_stay_in_step_and_count_each_sample_once():
    first, second = run_ranks(own_data, 2)
    for kind in ("list", "stream", "divided dataset", "own sampler"):
        batches = joined([first[kind], second[kind]])
        assert [batch[:2] for batch in batches] == [(4, False)] * 3 + [(2, False), (2, True)]
        micros = flat(batch[2] for batch in batches)
        assert sorted(flat(micro[2] for micro in micros)) == [*range(10), *range(100, 106)]
        assert len(set(flat(micro[1] for micro in micros))) == 16
    for kind in ("empty list", "empty dataset"):
        assert (first[kind], second[kind]) == ((2, [(0, [1, 2])]), (2, [(2, [1, 2])]))
    (warning,) = first["identical"] - first["quiet"]
    assert "read the same first batch" in warning
    assert first["replicated"] == second["replicated"]
