from pathlib import Path

import pytest

from netkiln.errors import InputError, ModelError
from netkiln.generate.chat import ChatTemplate

MESSAGES = [{"role": "user", "content": "a < é"}, {"role": "assistant", "content": "b"}]


def rendered(source):
    return ChatTemplate(source, {"bos_token": "<s>"}, Path("chat_template.jinja")).render(MESSAGES)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ bos_token }}{{ messages[0] | tojson }}", '<s>{"role": "user", "content": "a < é"}'),
        ("{% for x in messages %}{{ loop.index }}/{{ loop.length }}{{ '.' if loop.last }}{% endfor %}", "1/22/2."),
        ("  {% for x in messages %}\n{{ x.role }}{% break %}{% endfor %}", "user"),
        ("{% generation %}{{ '-' * 2**2 }}{% endgeneration %}{{ strftime_now('%Y') | length }}", "----4"),
        ("{% for x in missing %}{% else %}{{ tools is none and add_generation_prompt }}{% endfor %}", "True"),
    ],
)
def test_what_templates_use(source, expected):
    assert rendered(source) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for a in 'x' * 9999 %}{% for b in 'x' * 9999 %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{{ 'x' * 10**9 }}", "too long a text"),
        ("{{ 9**99999 }}", "too large a number"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_stays_in_its_sandbox(source, message):
    with pytest.raises(ModelError, match=f"chat_template.jinja: the chat template fails: .*{message}"):
        rendered(source)


def test_a_template_may_refuse_the_messages():
    with pytest.raises(InputError, match="refuses these messages: roles must alternate"):
        rendered("{{ raise_exception('roles must alternate') }}")
