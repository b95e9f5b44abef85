import jinja2
import pytest

import ember
from ember.text.sandbox import compile_template

MANY = "{% for i in range(99999) %}"


def repeating(start, step):
    loop = MANY + "{% set ns.x = " + step + " %}{% endfor %}"
    return "{% set ns = namespace(x=" + start + ") %}" + loop + "{{ ns.x }}"


ENDLESS = [
    MANY * 3 + "{% endfor %}" * 3,
    "{% for a in 'a' * 9999999 if not a %}{% endfor %}" * 99,
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    MANY + "some words " * 99 + "{% endfor %}",
    "{% set x = 'a' * 999999 %}{% set y %}" + MANY + "{{ x }}{% endfor %}{% endset %}",
    "{{ 'a' * 999999 }}",
    *(repeating("'ab'", step) for step in ("ns.x + ns.x", "ns.x ~ ns.x", "[ns.x, ns.x]")),
    *(repeating("'ab'", step) for step in ("{1: ns.x, 2: ns.x}", "dict(a=ns.x, b=ns.x).items()")),
    *(repeating("'\"'", step) for step in ("ns.x | tojson", "ns.x.replace('', ns.x)")),
    repeating("3", "ns.x * ns.x"),
    *(
        "{{ " + expression + " }}"
        for expression in (
            *("'a' * 10**12", "10**12 * [1]", "9 ** (9 ** 9)", "'a'.ljust(10**12)"),
            *(
                "'a' | center(width=10**12)",
                "[1] | batch(10**12, 1) | list",
                "'\t'.expandtabs(10**9)",
            ),
            *("'%999999999999s' % 1", "'%*s' % (10**12, 1)", "'%999999999999s' | format(1)"),
            *("'{:999999999999}'.format(1)", "'{:{}}'.format(1, 10**12)"),
            *("[[1]] | tojson(indent=10**12)", "['a'] | map('indent', 10**12, true) | list"),
            "range(99999) | map('string') | join('a' * 999999)",
            "('a' * 999999).join(range(99999) | map('string'))",
            "('a' * 999999) | replace('a', 'a' * 999999)",
        )
    ),
]


@pytest.mark.parametrize("source", ENDLESS, ids=range(len(ENDLESS)))
def test_what_loops_or_grows_without_end_is_stopped(source):
    with pytest.raises(ember.EmberError, match="the chat template was stopped"):
        compile_template(source)({})


def test_ordinary_templates_give_what_plain_jinja_gives():
    source = """
    {%- macro show(m, gap='-') %}{{ m.role | upper ~ gap * 3 }}{{ '%-5s%d%%' % (m.role, 2**3) }}
    {%- endmacro %}{% set ns = namespace(all='', seen=[]) %}
    {%- for m in messages[::-1] if m.role in ('user', 'tool') %}{{ show(m) }} {{ loop.revindex }}
    {%- set ns.all = ns.all + m.content.replace('a', 'bb').split('x')[-1] | trim %}
    {%- set a, b = '{}:{:>4}'.format(loop.index0 % 2, 1), m.get('o', {'k': [1]}) %}{{ a }}{{ b }}
    {%- else %}none{% endfor %}{{ ns.all | length }}{% set block %}{{ 1 < 2 }}{% endset %}
    {{- block | indent(2, true) }}{{ messages | map(attribute='role') | unique | join(', ') }}
    {%- for k, v in messages[0] | dictsort %}{{ k.ljust(9) }}{% endfor %}{{ 99999 * 99999 }}"""
    messages = [
        {"role": role, "content": "x a " * 99} for role in ("user", "assistant", "tool") * 400
    ]
    plain = jinja2.Template(source, trim_blocks=True, lstrip_blocks=True)
    for given in (messages, messages[1:2]):
        assert compile_template(source)({"messages": given}) == plain.render(messages=given)


def test_the_limits_grow_with_the_conversation():
    text = "word " * 4_000_000
    assert compile_template("{{ '<' + text + '>' }}")({"text": text}) == f"<{text}>"
    pairs = "{% for a in messages %}{{ messages[loop.index :] | length > 0 }}{% endfor %}"
    assert compile_template(pairs)({"messages": ["word " * 99] * 2000}) == "True" * 1999 + "False"
