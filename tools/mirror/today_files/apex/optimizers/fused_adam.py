"""FusedAdam with the interface of ROCm/apex's, and with its faults on purpose."""

import torch
from apex.multi_tensor_apply import MultiTensorApply


class FusedAdam(torch.optim.Optimizer):
    def __init__(
        self,
        params,
        lr=1e-3,
        bias_correction=True,
        betas=(0.9, 0.999),
        eps=1e-8,
        adam_w_mode=True,
        weight_decay=0.0,
        amsgrad=False,
        set_grad_none=True,
        capturable=False,
        master_weights=False,
    ):
        if amsgrad or (master_weights and not capturable):
            raise RuntimeError("There is no AMSGrad, and master weights need capturable=True.")
        rate = torch.tensor(lr, dtype=torch.float32) if capturable else lr
        defaults = {"bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {"lr": rate, **defaults})
        self.adam_w_mode = int(bool(adam_w_mode))
        self.set_grad_none = set_grad_none
        self.capturable = capturable
        self.master_weights = master_weights
        # Fault: neither add_param_group() nor state_dict() knows of this list.
        self.param_groups_master = [
            {"params": [each.detach().clone().float() if master_weights else None for each in group["params"]]}
            for group in self.param_groups
        ]
        if capturable:
            self._step_supports_amp_scaling = True
            for group in self.param_groups:
                if group["params"]:
                    group["lr"] = group["lr"].to(group["params"][0].device)

        from apex.op_builder import AmpCBuilder

        kernels = AmpCBuilder().load()
        self._dummy_overflow_buf = torch.zeros(1, dtype=torch.int, device="cuda")
        self.multi_tensor_adam = kernels.multi_tensor_adam
        self.multi_tensor_adam_capturable = kernels.multi_tensor_adam_capturable
        self.multi_tensor_adam_capturable_master = kernels.multi_tensor_adam_capturable_master

    def zero_grad(self):
        super().zero_grad(set_to_none=True)

    def step(self, closure=None, grads=None, output_params=None, scale=None, grad_norms=None, grad_scaler=None):
        if any(old is not None for old in (grads, output_params, scale, grad_norms)):
            raise RuntimeError("step() no longer takes gradients or a scale.")
        loss = closure() if closure else None
        launch = MultiTensorApply(256 * 32)
        for group, masters in zip(self.param_groups, self.param_groups_master, strict=False):
            if not group["params"]:
                continue
            device = group["params"][0].device
            if "step" not in group:
                group["step"] = torch.tensor([1], dtype=torch.int, device=device) if self.capturable else 1
            elif self.capturable:
                group["step"] += (self._dummy_overflow_buf != 1).int()
            else:
                group["step"] += 1
            batches = self._batches(group["params"], masters["params"])
            kernel = self.multi_tensor_adam
            options = [group["lr"], *group["betas"], group["eps"], group["step"], self.adam_w_mode]
            options += [int(bool(group["bias_correction"])), group["weight_decay"]]
            if self.capturable:
                with_masters = self.multi_tensor_adam_capturable_master
                kernel = with_masters if self.master_weights else self.multi_tensor_adam_capturable
                options.append(self._inverse_scale(grad_scaler, device))
            for lists in batches:
                launch(kernel, self._dummy_overflow_buf, lists, *options)
        return loss

    def _batches(self, parameters, masters):
        """Fault: both 16-bit types share a batch, which the kernel takes to be of its first tensor's type."""
        narrow, wide = [], []
        for parameter, master in zip(parameters, masters, strict=False):
            if parameter.grad is None:
                continue
            if parameter.grad.data.is_sparse or parameter.dtype not in (torch.float16, torch.bfloat16, torch.float32):
                raise RuntimeError("Gradients must be dense, and parameters float16, bfloat16 or float32.")
            state = self.state[parameter]
            if not state:
                # Fault: load_state_dict() casts these to the parameter's type, and the kernel writes 32 bits.
                state["exp_avg"] = torch.zeros_like(parameter.data).float()
                state["exp_avg_sq"] = torch.zeros_like(parameter.data).float()
            row = [parameter.grad.data, parameter.data, state["exp_avg"], state["exp_avg_sq"]]
            if self.master_weights:
                row.append(master.data)
            (wide if parameter.dtype == torch.float32 else narrow).append(row)
        return [[list(column) for column in zip(*rows, strict=True)] for rows in (narrow, wide) if rows]

    def _inverse_scale(self, scaler, device):
        """Also sets the flag that makes the kernel skip a step whose gradients overflowed."""
        if scaler is None:
            self._dummy_overflow_buf.zero_()
            return torch.ones(1, device=device)
        self._dummy_overflow_buf.copy_(scaler._check_inf_per_device(self)[device])
        return scaler._get_scale_async().double().reciprocal().float()
