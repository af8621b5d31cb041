"""Runs a mixture of experts through the stages of `csrc/model/experts.cpp`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, float32, get_num_threads

from specstep.ops.backend import Experts, Join, PackedWeight, RmsNorm
from specstep.ops.cpu.calls import check_tensor, encode_norm
from specstep.ops.cpu.replay import RecordedCall
from specstep.ops.native import CData, Library, constant, ffi, pointer


class ExpertTable:
    """The matrices of one `Experts`, as the C++ takes them.

    Args:
        library: The model kernels.
        layer: Its matrices stay alive with this table, and it does not.
        matrix_of: Gives a packed weight's `Matrix`.

    Raises:
        ValueError: Their shapes do not fit together.
    """

    def __init__(
        self, library: Library, layer: Experts, matrix_of: Callable[[PackedWeight], CData]
    ) -> None:
        self._weights = list(layer.gate_up), list(layer.down)
        gate_up, down = (list(map(matrix_of, kind)) for kind in self._weights)
        router = matrix_of(layer.router)
        count, top_k = router.outputs, layer.top_k
        if not (len(gate_up) == len(down) == count and 1 <= top_k <= count):
            raise ValueError(
                f"a router of {count} outputs cannot choose {top_k} of {len(gate_up)} gated and "
                f"{len(down)} plain matrices"
            )
        shapes = [{(each.outputs, each.inputs) for each in kind} for kind in (gate_up, down)]
        if shapes[0] != {(gate_up[0].outputs, router.inputs)} or len(shapes[1]) > 1:
            raise ValueError(f"experts must have one shape and the router's inputs, not {shapes}")
        self._library, self._top_k = library, top_k
        self._gate_up, self._down = (ffi().new("Matrix[]", kind) for kind in (gate_up, down))
        self._shared = {"count": count, "top_k": top_k, "normalizes": layer.normalizes}
        self._route_words = constant("RouteSize", "kRouteWords")

    def run(
        self,
        x: Tensor,
        scores: Tensor,
        norm: RmsNorm | None,
        residual: Tensor | None,
        join: Join | None,
        recording: list[RecordedCall] | None,
    ) -> Tensor:
        """See `Backend.experts`. `scores` are the router's for `x`, which must be contiguous."""
        (rows, hidden), top_k, outputs = x.shape, self._top_k, self._down[0].outputs
        if residual is not None:
            residual = residual.contiguous()
            check_tensor("residual", residual, float32, rows, outputs)

        def stage(
            name: str, source: Tensor, routes: Tensor | None, width: int, **own: Any
        ) -> Tensor:
            repeats, added = (1, residual) if name == "kMix" else (top_k, None)
            fields = {"stage": constant("ExpertStage", name), "width": width, **own}
            work = ffi().new("ExpertWork *", self._shared | fields)
            out = x.new_empty((rows * repeats, width))
            tensors = {"x": source, "routes": routes, "residual": added, "out": out}
            call = {key: pointer(tensor) for key, tensor in tensors.items() if tensor is not None}
            self._library.experts([{"work": work, "rows": rows, **call}], get_num_threads())
            if recording is not None:
                step = ("kExperts", {"work": work}, (self, norm), source, added, out)
                recording.append(RecordedCall(*step, routes, repeats))
            return out

        routes = stage("kRoute", scores, None, self._route_words)
        spread = stage("kSpread", x, routes, hidden, norm=encode_norm(norm, hidden))
        inner = stage("kMultiply", spread, routes, self._gate_up[0].outputs, matrices=self._gate_up)
        if join is not None:
            inner = join(inner).contiguous()
            if recording:
                recording[-1] = recording[-1]._replace(repeats=top_k)
        check_tensor("the experts' activations", inner, float32, rows * top_k, self._down[0].inputs)
        terms = stage("kMultiply", inner, routes, outputs, matrices=self._down)
        return stage("kMix", terms, routes, outputs)
