"""Seeded cases for Arm Compute Library, and the library itself under qemu."""

from tests.vendors.libraries.judging import VENDORS, Case, Draws, Driver, counted

_TYPES = ("float32", "float16", "int8", "uint8")
_KINDS = ("MAX", "AVG", "L2")


def draw(seed):
    draws = Draws(seed)
    rank, dtype = draws.one(2, 2, 3), draws.one("float32", "float32", "int8", "uint8")
    kind = draws.one(*_KINDS[:2] * 3, *["L2"] * (3 if dtype == "float32" else 1))
    kernel = [draws.between(1, 6 - rank) for _ in range(rank)]
    if rank == 2 and draws.chance(0.4):  # these have kernels of their own
        kernel = [draws.one(2, 2, 2, 3, 3, 7)] * 2
    padded, too_much = draws.chance(0.5), draws.chance(0.1)
    attributes = {
        "pool_type": kind,
        "pool_size": kernel,
        "stride": [draws.one(1, 1, 2, 2, 2, 3) for _ in kernel],
        "padding": [padded * draws.between(0, k - 1 + too_much) for k in kernel for _ in "ab"],
        "exclude_padding": draws.chance(0.6),
        "round_type": draws.one("FLOOR", "FLOOR", "CEIL"),
    }
    if draws.chance(0.06):
        kept = {"pool_size": kernel} if draws.chance(0.1) else {}
        attributes = {"pool_type": kind, "is_global_pooling": True, **kept}
    sizes = [max(k + draws.between(-draws.chance(0.2), 13 - 3 * rank), 1) for k in kernel[::-1]]
    sizes[-1] += 20 * draws.chance(0.1)
    shape = [draws.between(1, 2), *sizes, draws.one(1, 2, 3, 4, 5, 8, 16, 19)]
    options = draws.quants(dtype)
    if rank == 2:
        attributes["data_layout"] = draws.one("NHWC", "NCHW")
        if attributes["data_layout"] == "NCHW":
            shape = [shape[0], min(shape[-1], 3), *sizes]
        if kind == "MAX":
            attributes["use_inf_as_limit"] = draws.chance(0.75)
            if draws.chance(0.4 if dtype == "float32" else 0.03):
                options["return_indices"] = True
                attributes["use_kernel_indices"] = draws.chance(0.5)
    name = "PoolingLayer" if rank == 2 else "Pooling3dLayer"
    return Case("acl", name, attributes, (draws.array(shape, dtype),), options)


class Library:
    def __init__(self):
        root, program = VENDORS / "acl/root", VENDORS / "acl/driver"
        program.stat()
        folder = root / "usr/lib/aarch64-linux-gnu"
        loader = folder / "ld-linux-aarch64.so.1", "--library-path", folder
        self.driver = Driver("qemu-aarch64", "-cpu", "neoverse-n1", *loader, program)

    def __call__(self, case):
        (x,), given = case.inputs, case.attributes.get
        rank = x.ndim - 2
        quants = [case.options.get(f"{end}_quant") for end in ("input", "output")]
        return self.driver.arrays(
            (x.dtype, "uint32"),
            _TYPES.index(x.dtype.name),
            _KINDS.index(given("pool_type")),
            *counted(given("pool_size", [0] * rank)),
            *counted(given("stride", [1] * rank)),
            *counted(given("padding", [0, 0] * rank)),
            *counted(x.shape),
            given("data_layout") != "NCHW",
            given("exclude_padding", False),
            given("is_global_pooling", False),
            given("round_type") == "CEIL",
            given("use_inf_as_limit", True),
            given("use_kernel_indices", False),
            case.options.get("return_indices", False),
            *(f"{quant.scale} {quant.zero_point}" if quant else "0 0" for quant in quants),
            x.tobytes().hex(),
        )
