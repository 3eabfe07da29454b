"""Text and encoded images."""

from netkiln.formats.onnx.emitter import Emitter
from netkiln.formats.onnx.table import Attr, Row, flag, one_of, rows, writes
from netkiln.ir import Value
from netkiln.ops import strings

rows(
    Row("StringConcat", strings.StringConcat, since=20),
    Row("StringSplit", strings.StringSplit, since=20, delimiter=Attr("delimiter", ""), maxsplit=Attr("max_splits", -1)),
    Row("RegexFullMatch", strings.RegexFullMatch, since=20, pattern=Attr("pattern", "")),
    Row(
        "StringNormalizer",
        strings.StringNormalizer,
        since=10,
        stopwords=Attr("stop_words", ()),
        is_case_sensitive=flag("case_sensitive"),
        case_change_action=Attr("case", "NONE", {"NONE": "keep", "LOWER": "lower", "UPPER": "upper"}),
    ),
    Row(
        "ImageDecoder",
        strings.ImageDecoder,
        since=20,
        pixel_format=one_of("pixel_format", "RGB", "BGR", "Grayscale"),
    ),
    Row(
        "TfIdfVectorizer",
        strings.TfIdfVectorizer,
        since=9,
        mode=Attr("mode", values={name: name for name in ("TF", "IDF", "TFIDF")}),
        min_gram_length=Attr("min_length"),
        max_gram_length=Attr("max_length"),
        max_skip_count=Attr("max_skip"),
        ngram_counts=Attr("starts"),
        ngram_indexes=Attr("columns"),
        pool_int64s=Attr("numbers", ()),
        pool_strings=Attr("words", ()),
        weights=Attr("weights", ()),
    ),
)


@writes(strings.ToString, strings.FromString)
def write_cast(out: Emitter, op: strings.ToString | strings.FromString, x: Value) -> str:
    return out.op("Cast", x, to=out.node.output.dtype)
