"""Plays many seeds, or tells the story of one."""

import argparse
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.faults.run import Run


def play(seed):
    run, began = Run(seed), time.process_time()
    try:
        digest, failure = run.play(), ""
    except Exception as error:
        digest, failure = "", f"{type(error).__name__}: {error}"
    run.seen["simulated second"] = round(run.clock.now)
    return seed, digest, failure, run.seen, time.process_time() - began


def tell(seed):
    try:
        print(Run(seed, print).play())
    except Exception:
        traceback.print_exc(file=sys.stdout)
        return 1
    return 0


def main():
    parser = argparse.ArgumentParser("scripts/faults", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many (10,000)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (0)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes (one for each core)")
    parser.add_argument("--tell", type=int, metavar="SEED", help="print all that happens in this seed")
    parser.add_argument("--digests", action="store_true", help="print each seed's digest")
    parser.add_argument("--counts", action="store_true", help="print how often each fault and path was met")
    options = parser.parse_args()
    if options.seeds < 1 or options.jobs < 1:
        parser.error("--seeds and --jobs must be at least 1")
    if options.tell is not None:
        return tell(options.tell)
    seeds, seen, failed, cpu_s = range(options.first, options.first + options.seeds), Counter(), 0, 0
    with ProcessPoolExecutor(options.jobs) as pool:
        for seed, digest, failure, counts, spent_s in pool.map(play, seeds, chunksize=10):
            seen, failed, cpu_s = seen + counts, failed + bool(failure), cpu_s + spent_s
            if failure or options.digests:
                print(f"seed {seed}: {failure[:400] or digest}", flush=True)
            if (seed - options.first) % 500 == 499:
                print(f"{seed - options.first + 1:,} played, {failed} failed", file=sys.stderr, flush=True)
    for what in sorted(seen) if options.counts else ():
        print(f"{seen[what]:12,}  {what}")
    print(
        f"{len(seeds) - failed:,} of {len(seeds):,} seeds passed, in {cpu_s:.0f} CPU-seconds", file=sys.stderr
    )
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
