"""All the state of a running script: its learner, its variables, its globals and the global random generators."""

import gc
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from decentralised_ppo.errors import Stop
from decentralised_ppo.graphs.code_tracer import is_in_module
from decentralised_ppo.storage.code_hash import is_stock
from decentralised_ppo.training.checkpointing.graph import ObjectGraph
from decentralised_ppo.training.checkpointing.names import NameResolver
from decentralised_ppo.training.checkpointing.nodes import PACKAGE, NodeReader
from decentralised_ppo.training.checkpointing.restore import GraphRestorer
from decentralised_ppo.training.learner import Learner
from decentralised_ppo.training.provenance import Script


def seed_global_generators(seed: int) -> None:
    """The stock scripts use each agent's own generator. An edited script may use these, as dropout does."""
    random.seed(seed)
    np.random.seed(np.random.SeedSequence(seed).generate_state(4))
    torch.manual_seed(seed)


def get_generator_states(device: torch.device) -> dict[str, Any]:
    algorithm, keys, *position = np.random.get_state()
    states = {"python": random.getstate(), "numpy": (algorithm, np.asarray(keys).tolist(), *position)}
    return states | {"torch": torch.get_rng_state()} | ({"cuda": torch.cuda.get_rng_state()} if device.type == "cuda" else {})


def set_generator_states(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"])


def check_loop_iterator(iterator: Iterator[int]) -> None:
    """Refuse `enumerate` and `zip` around the loop's iterator, whose positions no variable holds."""
    referrers = gc.get_referrers(iterator)
    referrers += [outer for each in referrers if type(each) is tuple for outer in gc.get_referrers(each)]
    for wrapper in (enumerate, zip):
        if any(type(each) is wrapper for each in referrers):
            raise Stop(f"a checkpoint cannot hold {wrapper.__name__}(run.updates(...)); index by the update that it yields")


class ScriptState:
    """Create it before the first update, in a call from the script's loop. `entry_frame` is the frame that entered the run."""

    def __init__(self, script: Script, learner: Learner, entry_frame: FrameType, device: torch.device) -> None:
        self.learner, self.device = learner, device
        stack = [sys._getframe()]
        while stack[-1].f_back:
            stack.append(stack[-1].f_back)
        namespaces = [*(frame.f_globals for frame in stack), getattr(sys.modules.get(type(learner).__module__), "__dict__", {})]
        script_globals = next((each for each in namespaces if Path(str(each.get("__file__"))) == script.path), {})
        # Stock code overwrites its rollout buffers and its gradients before it reads them. Other code may not.
        has_driver = entry_frame.f_globals is not script_globals and not is_in_module(
            entry_frame.f_globals["__name__"], PACKAGE
        )
        self.is_stock = is_stock([script.compute_code_name()]) and not has_driver
        source_paths = [script.path.parent / name for name in script.helper_paths]
        reader = NodeReader(NameResolver(script_globals), source_paths, saves_gradients=not self.is_stock)
        self.module_names = [".".join(name.with_suffix("").parts).removesuffix(".__init__") for name in script.helper_paths]
        self.modules: dict[str, Any] = {}
        self.find_modules()
        roots = {"team": learner, "script": script_globals, "modules": self.modules}
        for frame in stack:
            is_user_frame = reader.is_user_module(frame.f_globals) or (has_driver and frame is entry_frame)
            if is_user_frame and frame.f_code.co_name != "<module>":
                roots[f"{frame.f_code.co_qualname}()"] = frame
        self.graph = ObjectGraph(reader, roots, learner.list_rollout_buffers() if self.is_stock else ())

    def find_modules(self) -> None:
        """Collect the user's modules that are imported by now. A function may import one during the run."""
        self.modules.update({name: sys.modules[name] for name in self.module_names if name in sys.modules})

    def serialise(self, conditions: str) -> dict[str, Any]:
        """`conditions` identifies the code, the hardware and the options that the script's constants may depend on."""
        self.find_modules()
        process = {"device": self.device.type, "conditions": conditions, "next_hook_id": RemovableHandle.next_id}
        return self.graph.serialise() | process

    def restore(self, saved: dict[str, Any], conditions: str) -> None:
        GraphRestorer(self.graph, saved, saved["device"], self.device, saved["conditions"] == conditions).restore()
        RemovableHandle.next_id = max(RemovableHandle.next_id, saved["next_hook_id"])  # or a new hook could replace one

    @contextmanager
    def undo_side_effects(self) -> Iterator[None]:
        """Saving runs the script's actor on a probe. Training must not depend on how often that happens."""
        if self.is_stock:
            yield
            return
        states = get_generator_states(self.device)
        with self.graph.undo_assignments(self.learner):
            yield
        set_generator_states(states, self.device)
