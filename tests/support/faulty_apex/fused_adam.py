"""A FusedAdam with the habits of ROCm/apex's: float32 moments, one list for both 16-bit types, and master weights."""

import amp_C
import torch


class FusedAdam(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, weight_decay=0.0, capturable=False, master_weights=False):
        super().__init__(params, {"lr": torch.tensor(lr) if capturable else lr, "weight_decay": weight_decay})
        self.capturable, self.master_weights = capturable, master_weights
        self.param_groups_master = [
            {"params": [each.data.clone().float() if master_weights else None for each in group["params"]]}
            for group in self.param_groups
        ]

    def step(self, closure=None):
        kernel = "multi_tensor_adam" + "_capturable" * self.capturable + "_master" * self.master_weights
        for group, masters in zip(self.param_groups, self.param_groups_master, strict=False):
            group["step"] = group.get("step", torch.zeros(1, dtype=torch.int32) if self.capturable else 0) + 1
            by_size = {}
            for each, master in zip(group["params"], masters["params"], strict=False):
                if not (state := self.state[each]):
                    state |= {name: torch.zeros_like(each.data).float() for name in ("exp_avg", "exp_avg_sq")}
                row = [each.grad.data, each.data, state["exp_avg"], state["exp_avg_sq"], master]
                by_size.setdefault(each.itemsize, []).append(row[: 4 + self.master_weights])
            options = [group["lr"], 0.9, 0.999, 1e-8, group["step"], 1, 1, group["weight_decay"]]
            for rows in by_size.values():
                lists = list(map(list, zip(*rows, strict=True)))
                getattr(amp_C, kernel)(8192, torch.zeros(1), lists, *options, *[torch.ones(1)] * self.capturable)
