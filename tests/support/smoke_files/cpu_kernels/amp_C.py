"""apex's multi-tensor kernels in float32 torch on the CPU. FAULT names what they get wrong."""

import torch

FAULT = ""


def each(lists):
    for tensors in zip(*lists, strict=True):
        if not all(t.is_contiguous() or t.is_contiguous(memory_format=torch.channels_last) for t in tensors):
            raise RuntimeError("A tensor was not contiguous.")
        if len({tensor.is_contiguous() for tensor in tensors}) > 1:
            raise RuntimeError("A tensor was channels-last and its partner was contiguous.")
        yield [tensor.data for tensor in tensors]


def watch(flag, *tensors):
    if not all(tensor.isfinite().all() for tensor in tensors) and FAULT != "no overflow is flagged":
        flag.fill_(1)


def norm(tensor):
    return tensor.double().norm().float()


def multi_tensor_scale(_chunk, flag, lists, scale):
    for source, target in each(lists):
        watch(flag, source)
        scaled = source.float() * scale
        if FAULT == "scale saturates":
            scaled = scaled.clamp(torch.finfo(target.dtype).min, torch.finfo(target.dtype).max)
        target.copy_(scaled)


def multi_tensor_axpby(_chunk, flag, lists, a, b, checked):
    for x, y, target in each(lists):
        watch(flag, *((x, y) if checked < 0 else [(x, y)[checked]]))
        target.copy_(a * x.float() + b * y.float())


def multi_tensor_l2norm(_chunk, flag, lists, per_tensor):
    lost = FAULT == "l2norm loses the last element of a long tensor"
    tensors = [one[:-1] if lost and one.numel() > 65536 else one for (one,) in each(lists[:1])]
    if FAULT == "l2norm counts chunks without the first tensor":
        tensors[0] = tensors[0][: max([65536, *map(len, tensors[1:])])]
    norms = torch.stack(list(map(norm, tensors)))
    watch(flag, norms)
    return norm(norms).view(1), norms[: None if per_tensor else 0]


def multi_tensor_l2norm_scale(chunk, flag, lists, scale, per_tensor):
    multi_tensor_scale(chunk, flag, lists, scale)
    return multi_tensor_l2norm(chunk, flag, lists, per_tensor)


def moments(g, m, v, beta1, beta2, eps, step, corrected, share=None):
    beta1, beta2 = torch.tensor([beta1, beta2])
    mean, square = beta1 * m.float() + (share or 1 - beta1) * g, beta2 * v.float() + (1 - beta2) * g * g
    m.copy_(mean), v.copy_(square)
    if corrected:
        mean, square = mean / (1 - beta1**step), square / (1 - beta2**step)
    return mean / ((square + eps**2).sqrt() if FAULT == "adam has eps under the root" else square.sqrt() + eps)


def multi_tensor_adam(chunk, _flag, lists, lr, beta1, beta2, eps, step, decoupled, corrected, decay):
    corrected = corrected and FAULT != "adam without bias correction"
    decoupled = decoupled or FAULT == "adam ignores the decay mode"
    step = (step - 1) % 255 + 1 if FAULT == "adam counts steps in a byte" else step
    if FAULT == "adam does nothing" or (FAULT == "adam skips one step" and step == 4):
        return
    if FAULT == "adam returns at a learning rate of zero" and not lr:
        return
    for g, p, m, v, *master in list(each(lists))[: 36 if FAULT == "adam stops after one launch's tensors" else None]:
        weight = (master[0] if master else p).float()
        gradient = g.float().nan_to_num(0, 0, 0) if FAULT == "adam hides NaN" else g.float()
        update = moments(gradient if decoupled else gradient + decay * weight, m, v, beta1, beta2, eps, step, corrected)
        if decoupled:
            update += decay * weight
        if FAULT == "adam skips the last chunk":
            update[len(update) // chunk * chunk or len(update) :] = 0
        if FAULT == "adam stops after one launch's chunks":
            update[320 * chunk :] = 0
        if FAULT == "adam writes past the end":
            p.as_strided([1], [1], p.storage_offset() + p.numel()).zero_()
        if FAULT == "adam changes the gradient":
            g.neg_()
        updated = weight - lr * update
        for target in (p, *master):
            target.copy_(updated)


def multi_tensor_lamb(
    _chunk, _flag, lists, lr, b1, b2, eps, step, corrected, decay, averaged, mode, total, most, always
):
    for g, p, m, v in each(lists):
        gradient = g.float() / (total[0] / most).clamp(min=1) + (0 if mode else decay * p.float())
        g.copy_(
            moments(gradient, m, v, b1, b2, eps, step, corrected, None if averaged else 1) + mode * decay * p.float()
        )
        trusted = (always or decay) and norm(p) and norm(g)
        p.copy_(p.float() - lr * (norm(p) / norm(g) if trusted else 1) * g.float())


def multi_tensor_lamb_stage1_cuda(_chunk, _flag, lists, decays, step, beta1, beta2, eps, total, most):
    for (g, p, m, v, update), decay in zip(each(lists), decays, strict=True):
        update.copy_(moments(g / (total / most).clamp(min=1), m, v, beta1, beta2, eps, step + 1, True) + decay * p)


def multi_tensor_lamb_stage2_cuda(_chunk, _flag, lists, weight_norms, update_norms, lr, decay, always):
    for (p, update), trust in zip(each(lists), weight_norms / update_norms, strict=True):
        p -= lr * (trust if always or decay else 1) * update


def multi_tensor_sgd(_chunk, flag, lists, decay, momentum, dampening, lr, nesterov, first, decay_after, scale):
    for g, p, m, *copies in [] if flag else each(lists):
        gradient = g.float() * scale + (0 if decay_after else decay * p.float())
        if momentum:
            velocity = gradient if first else m.float() * momentum + (1 - dampening) * gradient
            m.copy_(velocity)
            gradient = gradient + momentum * velocity if nesterov else velocity
        p -= (lr * (gradient + decay_after * decay * p.float())).to(p.dtype)
        for copy in copies:
            copy.copy_(p)


def multi_tensor_adagrad(_chunk, _flag, lists, lr, eps, decoupled, decay):
    for g, p, h in each(lists):
        gradient = g.float() + (0 if decoupled else decay * p.float())
        total = h.float() + gradient * gradient
        h.copy_(total)
        p.copy_(p.float() - lr * (gradient / (total.sqrt() + eps) + decoupled * decay * p.float()))


def multi_tensor_novograd(_chunk, _flag, lists, norms, lr, b1, b2, eps, step, corrected, decay, averaged, mode, kind):
    first, second = (1 - b1**step, (1 - b2**step) ** 0.5) if corrected else (1, 1)
    for (g, p, m), kept in zip(each(lists), norms, strict=True):
        kept.copy_((b2 * kept**2 + (1 - b2) * norm(g) ** 2).sqrt() if kind else b2 * kept + (1 - b2) * g.abs().max())
        divisor, gradient, shrink = kept / second + eps, g.float(), decay * p.float()
        mean = b1 * m.float() + (1 - b1 if averaged else 1) * (gradient if mode else gradient / divisor + shrink)
        m.copy_(mean)
        p.copy_(p.float() - lr * (mean / first / divisor + shrink if mode else mean / first))
