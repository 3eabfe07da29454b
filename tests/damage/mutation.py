"""Changes that are likely to get past a format's outer syntax."""

import json
import re

_NUMBERS = [-1, 0, 1, 2, 3, 7, -5, 0.5, 65536, 2**31 - 1, 2**40, 2**63, 10**30]
_WORD = re.compile(rb'"[^"\n]*"|-?\d+(?:\.\d+)?|\w+|\[[^][\n]*\]')


def mutated(content, rng):
    for _ in range(rng.choice([1, 1, 2])):
        is_text = content[:4096].isascii() and b"\0" not in content and _WORD.search(content)
        if not is_text or rng.random() < 0.1:
            content = _changed_byte(content, rng)
        elif rng.random() < 0.6 and (document := _json_in(content)):
            content = json.dumps(_changed_tree(document, rng)).encode()
        else:
            content = _changed_word(content, rng)
    return content


def _json_in(text):
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


def _changed_tree(document, rng):
    """Removes a part, or puts in its place a number, or a copy of a part that has the same key elsewhere."""
    places = [(document, key) for key in document]
    for holder, key in places:  # which grows
        if isinstance(part := holder[key], dict | list):
            places += [(part, inner) for inner in (part if isinstance(part, dict) else range(len(part)))]
    holder, key = rng.choice(rng.choice([places, [place for place in places if place[1] in ("arg", "op")] or places]))
    if rng.random() < 0.15:
        del holder[key]
    elif isinstance(holder[key], int | float):
        holder[key] = rng.choice(_NUMBERS)
    else:
        holder[key] = json.loads(json.dumps(rng.choice([other[key] for other, name in places if name == key])))
    return document


def _changed_word(text, rng):
    words = list(_WORD.finditer(text))
    old = rng.choice(words)
    if re.fullmatch(rb"[-\d.]+", old[0]) and rng.random() < 0.9:
        new = str(rng.choice(_NUMBERS)).encode()
    else:
        alike = [word[0] for word in words if word[0][:1].isalpha() == old[0][:1].isalpha()]
        new = rng.choice(alike if rng.random() < 0.7 else [b"", b"[]", b"null", b"-1", b"[[1]]", b'""'])
    return text[: old.start()] + new + text[old.end() :]


def _changed_byte(content, rng):
    if not content:
        return content
    small = [at for at in rng.choices(range(len(content)), k=8) if 0 < content[at] < 32]  # sizes, tags and axes
    at = small[0] if small and rng.random() < 0.6 else rng.randrange(len(content))
    new = rng.choice([0, 1, 2, 3, 5, 127, 255, content[at] ^ 1 << rng.randrange(8)])
    return content[:at] + bytes([new]) + (content[at + 1 :] if rng.random() < 0.97 else b"")
