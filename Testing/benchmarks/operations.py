"""Count what a GPU without Triton would be asked to do for one slice. No GPU is needed.

python -m Testing.benchmarks.operations [--size 512] [--methods nmar graphmar] [--where]

The correction runs on the CPU with its kernels switched off, which leaves the plain-torch path of a GPU. A batch of
slices makes the same round trips as one slice. Views launch nothing and are not counted.
"""

import argparse
import traceback
from collections import Counter
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ctmar
from ctmar.kernels.cpu import plain_torch
from ctmar.phantom import make_phantom

PACKAGE = Path(ctmar.__file__).parent
# The host needs these results, or their sizes, before it can go on.
WAITING = {"nonzero", "item", "is_nonzero", "_local_scalar_dense", "masked_select", "equal", "_unique2"}
ONCE = {"_apply", "directions", "_ramp"}  # Moving a model, and tables that are kept.


def note(places):
    """Count one for the innermost function of ctmar that is running, unless it is preparing for all slices."""
    frames = [(Path(frame.f_code.co_filename), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)]
    if not any(path.name == "weights.py" or name in ONCE for path, name in frames):
        path, name = next((path, name) for path, name in frames if path.is_relative_to(PACKAGE))
        places[f"{path.relative_to(PACKAGE)}:{name}"] += 1


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self.waits, self.largest = Counter(), Counter(), 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result, name = operation(*arguments, **(options or {})), operation.overloadpacket.__name__
        if name in WAITING or (name == "index" and any(getattr(i, "dtype", None) == torch.bool for i in arguments[1])):
            note(self.waits)
        if not operation.is_view and "empty" not in name:
            note(self.launches)
            sizes = [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
            self.largest = max([self.largest, *sizes])
        return result


class Copies(TorchFunctionMode):
    """Calls that would copy between the host and a GPU."""

    def __init__(self):
        super().__init__()
        self.places = Counter()

    def __torch_function__(self, function, types, arguments=(), options=None):
        given = [*arguments, *(options or {}).values()]
        sent = function in (torch.Tensor.to, torch.tensor, torch.as_tensor) and torch.device in map(type, given)
        if sent or function in (torch.Tensor.cpu, torch.Tensor.tolist):
            note(self.places)
        return function(*arguments, **(options or {}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--methods", nargs="+", default=ctmar.METHODS)
    parser.add_argument("--where", action="store_true", help="list the functions behind the counts")
    options = parser.parse_args()
    torch.set_num_threads(1)  # Counting sees only this thread.
    phantom = make_phantom(size=options.size)
    hu = phantom.corrupted[(phantom.corrupted > 2500).sum((1, 2)).argmax()]

    print(f"{'':10}{'operations':>12}{'waits':>8}{'copies':>8}{'largest tensor, MB':>20}")
    for method in options.methods:
        with plain_torch(), Operations() as operations, Copies() as copies:
            ctmar.correct(hu, phantom.spacing[-2:], method=method, device="cpu")
        counts = {"operations": operations.launches, "waits": operations.waits, "copies": copies.places}
        launches, waits, copied = (places.total() for places in counts.values())
        print(f"{method:10}{launches:12}{waits:8}{copied:8}{operations.largest / 1e6:20.0f}", flush=True)
        for name, places in counts.items() if options.where else ():
            print(f"  {name}:", ", ".join(f"{place} {number}" for place, number in places.most_common(10)))


if __name__ == "__main__":
    main()
