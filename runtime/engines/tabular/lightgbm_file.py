"""Checks a LightGBM text file. LightGBM trusts it, and runs in the server, where a crash would end every model."""

import re

from modelpool.runtime.core.errors import LoadError

# A feature's values, if they are categories or may be an ordered category's codes.
_MAYBE_CODES = re.compile(r"^feature_infos=(?:.* )?(?:-?\d+(?::|\s)|\[0:\d+\])", re.MULTILINE)
_PARAMETERS = re.compile(r"(?:(?:\[\w+: .*\])?\n)*end of parameters\n")
_SIZES = ("max_feature_idx", "num_class", "num_tree_per_iteration")
_FOR_EACH_SPLIT = ("split_feature", "threshold", "decision_type", "left_child", "right_child")


def checked(text: str) -> str:
    """The text to load. It has no `tree_sizes`, with which LightGBM parses in threads that abort on an error."""
    _check_whole(text)
    head, *trees = text.partition("\nend of trees")[0].split("\nTree=")
    try:
        header = _fields(head)
        (last_feature,), (outputs,), (trees_a_round,) = (map(int, header[name]) for name in _SIZES)
        stated = {*map(int, re.findall(r" num_class:(\S*)", head))}
        is_sound = outputs > 0 and stated | {trees_a_round} == {outputs} and len(trees) % outputs == 0
        is_sound = is_sound and len(header.get("tree_sizes", trees)) == len(trees)
        is_sound = is_sound and header.get("objective", ["none"])[0].isidentifier()
        is_sound = is_sound and "\0" not in text and "\r" not in text
        is_sound = is_sound and bool(_PARAMETERS.match(text.partition("\nparameters:\n")[2]))
        is_sound = is_sound and all(_is_a_tree(_fields(tree), last_feature + 1) for tree in trees)
    except (ValueError, LookupError, TypeError):
        is_sound = False
    if not is_sound:
        raise LoadError("its trees or its parameters don't hold together, so it may be damaged; save or copy it again")
    return re.sub(r"\ntree_sizes=.*", "", text, count=1).rstrip() + "\n"


def _check_whole(text: str) -> None:
    """LightGBM would load the trees that are there, and take categories for numbers."""
    body, end, rest = text.partition("\nend of parameters")
    if not text.startswith("tree") or not end or "\nend of trees" not in body:
        raise LoadError("it is not a whole LightGBM model, as `save_model` writes it")
    # Only Python writes the last line, and only the command line names the training data.
    if "\npandas_categorical:" in rest or re.search(r"\n\[data: [^]]", body):
        return
    if rest != "\n" or _MAYBE_CODES.search(body):
        raise LoadError(
            "it is not a whole LightGBM model: its last line, which lists the categories, is missing; copy it again, "
            "or, if Python didn't save it, add the line pandas_categorical:null"
        )


def _fields(text: str) -> dict[str, list[str]]:
    """LightGBM splits only at spaces."""
    lines = (line.partition("=") for line in text.split("\n"))
    return {name: [*filter(None, values.split(" "))] for name, _, values in lines}


def _is_a_tree(tree: dict[str, list[str]], features: int) -> bool:
    """Whether every walk ends at a leaf, and looks only at columns and categories that are there."""

    def whole_numbers(name: str) -> list[int]:
        return [*map(int, tree[name])]

    (leaves,), (sets,) = whole_numbers("num_leaves"), whole_numbers("num_cat")
    if len(tree["leaf_value"]) != leaves or any(len(tree[name]) != leaves - 1 for name in _FOR_EACH_SPLIT):
        return False
    used = whole_numbers("split_feature")
    if tree.get("is_linear", ["0"]) != ["0"]:
        used += (terms := whole_numbers("leaf_features"))
        counts = whole_numbers("num_features")
        if {len(counts), len(tree["leaf_const"])} != {leaves} or {len(terms), len(tree["leaf_coeff"])} != {sum(counts)}:
            return False
    bounds = whole_numbers("cat_boundaries") if sets else [0]
    kinds = zip(whole_numbers("decision_type"), tree["threshold"], strict=True)
    children = sorted(whole_numbers("left_child") + whole_numbers("right_child"))
    return (
        (leaves == 1 or children == [*range(-leaves, 0), *range(1, leaves - 1)])
        and all(0 <= feature < features for feature in used)
        and all(0 <= int(threshold) < sets for kind, threshold in kinds if kind & 1)
        and len(bounds) == sets + 1
        and [0, *bounds[1:]] == sorted(bounds)
        and bounds[-1] == len(tree["cat_threshold"] if sets else ())
    )
