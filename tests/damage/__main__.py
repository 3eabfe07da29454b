"""Loads damaged models: `python -m damage COUNT [READER...]`, with tests/ on the path."""

import random
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from damage.mutation import mutated
from damage.samples import READERS, limit_process, samples

limit_process()
faults = set()
for reader in sys.argv[2:] or READERS:
    with tempfile.TemporaryDirectory() as folder:
        valid, counts = samples(reader, Path(folder)), Counter()
        for seed in range(int(sys.argv[1])):
            sample = (rng := random.Random(seed)).choice(valid)
            try:
                counts["loaded" if sample.loads(mutated(sample.file.read_bytes(), rng)) else "refused"] += 1
            except (Exception, KeyboardInterrupt) as error:
                counts["faults"] += 1
                if (place := str(traceback.extract_tb(error.__traceback__)[-1])) not in faults:
                    print(f"{reader}, seed {seed}: {traceback.format_exc(-3)}", flush=True)
                faults.add(place)
        print(f"{reader}: {dict(sorted(counts.items()))}", flush=True)
sys.exit(bool(faults))
