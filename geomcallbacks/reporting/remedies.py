"""What to do about a note. They are matched by wording, so that older histories get them too."""

import re

_MORE_EXAMPLES = "Use more held-out examples, with HeldOut(size=...)."
_REMEDIES = {
    "^unconfirmed|loss is assumed": "Give HeldOut your own forward, targets or loss.",
    "capped by the sample count.*batches": "Lower HeldOut's batch_size, or raise its size.",
    "capped by the sample count.*examples": _MORE_EXAMPLES,
    "sample count.*columns|reads low": "Raise HeldOut(size=...) above the width, or pool='tokens'.",
    r"only \d+ (rows|cases|positions|examples)|no case meets|no label has both": _MORE_EXAMPLES,
    "single class|targets are (constant|all the same)": "Use examples whose targets differ.",
    "rounding noise may inflate": "Read the lower rank that it gives, or keep weights in float32.",
    "above rounding noise": "None: the layer is too collapsed to have a slope. Read its RankMe.",
    "power-law fit": "Read the eigenspectrum, and not α.",
    "from a sketch": "None, if 1% is close enough.",
    "times a pass": "Choose a layer that runs once.",
    "probe did not converge": "Raise LinearProbe's l2.",
    "couples examples": "Compare it only at the same batch_size.",
    "NaN or infinity|not finite|the value is": "Check the learning rate, precision and data.",
    "(activations|gradients) are all": "Check whether the model has died.",
    "first measured at": "Read it as the value at that step.",
    "new baseline|changed from": "Compare only the values from that step on.",
    "out of memory|OutOfMemory|MemoryError": "Lower HeldOut's batch_size.",
    "finite differences": "None, if that accuracy is enough.",
    "off from a symmetric": "Run the model in float32, or choose other parameters.",
    "chains diverged": "Lower step_size, or raise the localization.",
    "unembedding tie": "Choose another k.",
    "not nested": "Order the events so that each implies those before it.",
    "no reason was recorded": "Check what was logged at those steps.",
}
_ADVICE = re.compile(r"[;.] ((?:raise|lower|give|use|sample|write|pass|say|name) [^;]+)", re.I)
_OF_A_GAP = "Pass strict=True to the callback to see where it fails."
_OF_A_DOUBT = "Don't rest a conclusion on it alone."


def without_advice(note: str) -> str:
    return _ADVICE.sub("", note)


def remedy(note: str, is_gap: bool) -> str:
    """
    Examples:
        >>> remedy("poor power-law fit (R² = 0.81)", False)
        'Read the eigenspectrum, and not α.'
        >>> remedy("Lanczos has not converged (residual 0.2); raise max_products", False)
        'Raise max_products.'
    """
    own = [f"{advice[0].upper()}{advice[1:].rstrip('.')}." for advice in _ADVICE.findall(note)]
    parts = note.split("; ")
    known = [next((r for p, r in _REMEDIES.items() if re.search(p, part)), None) for part in parts]
    found = dict.fromkeys(filter(None, (*own, *known)))
    return " ".join(found) or (_OF_A_GAP if is_gap else _OF_A_DOUBT)
