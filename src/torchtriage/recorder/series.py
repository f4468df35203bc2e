"""Reads the steps of each process, and the samples of each host."""

from collections import defaultdict
from collections.abc import Iterator

from torchtriage.evidence import MIB, Observation
from torchtriage.evidence.machine import Host
from torchtriage.evidence.recording import HostSample, Pace, Training, WatchedHost
from torchtriage.recorder import schema
from torchtriage.recorder.recording import Record, Recording, quote


def read(recording: Recording) -> Iterator[Observation]:
    for process, steps in steps_by_process(recording).items():
        paces = (Pace(note["step"], note["time"], note["fastest_seconds"]) for note in steps)
        last = steps[-1]
        said = quote(last, f"step {last['step']:,} took {1000 * last['seconds']:,.1f} ms")
        yield Training(last["node"], process, tuple(paces), said)
    for node, samples in grouped(recording.of("sample"), "node").items():
        yield WatchedHost(node, tuple(map(_host_sample, samples)))


def grouped(records: list[Record], field: str) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record[field]].append(record)
    return groups


def steps_by_process(recording: Recording) -> dict[str, list[Record]]:
    return {
        process: sorted({note["step"]: note for note in notes}.values(), key=lambda n: n["step"])
        for process, notes in grouped(recording.of("steps"), "process").items()
    }


def _host_sample(record: Record) -> HostSample:
    host, job_bytes = Host(**schema.fields(record["host"], schema.HOST)), record.get("job_bytes")
    parts = [f"RAM {host.ram_available_bytes // MIB:,} of {host.ram_bytes // MIB:,} MiB available"]
    if job_bytes:
        parts.append(f"the job holds {job_bytes // MIB:,} MiB")
    return HostSample(record["time"], job_bytes, host, quote(record, "; ".join(parts)))
