"""Writes YAML that ``read_yaml`` reads back as it was, and so does any reader of YAML 1.1."""

import yaml

from sb3_marl.utils.typed_text import PASTED_CHARACTERS
from sb3_marl.utils.yaml_reader import PLAIN_VALUES, TAG


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Outside of quotes, the reader tidies tabs and pasted characters.
        needs_quotes = not text.isprintable() or text != text.translate(PASTED_CHARACTERS)
        return self.represent_scalar(TAG + "str", text, style='"' if needs_quotes else None)


_Dumper.add_representer(str, _Dumper.represent_text)
# A dumper quotes the text that it would itself take for another type, such as "1e-3" or "None".
for _resolver in PLAIN_VALUES:
    _Dumper.add_implicit_resolver(*_resolver)


def to_yaml(content: object) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
