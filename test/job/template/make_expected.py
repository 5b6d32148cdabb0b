"""Writes expected.jsonl: a line of variables, and then templates with what transformers makes of them,
or null where it fails.

    tools/pytorch --onnx test/job/template/make_expected.py
"""

import json
import pathlib
import random

from transformers.utils import chat_template_utils

VARIABLES = {
    "messages": [
        {"role": "system", "content": " Be brief.\n"},
        {"role": "user", "content": "Héllo, 世界 🙂"},
        {
            "role": "assistant",
            "content": "<plan>\nhm\n</plan>\n\nHi",
            "calls": [{"call": {"name": "f", "id": 7}}],
        },
        {"role": "tool", "content": None},
    ],
    "tool": {"z": [1, -2.5, 1e-5, 1e16, 100.0, 0.0001, True, None], "a": {}, "items": [], "é": {"k": "v"}},
    "odd": '"it\'s" \\ \t\r\n\b\f\x01\x7f\x85\xa0é\u200b\u2028世🙂\U000e0001',
    "spaced": "\x1c\u3000\xa0 a\u200b b\u2003\x85\n",
    "nothing": None,
}

EXPRESSIONS = r"""
1 + 2 * 3 - -4, 7 // 2, -7 // 2, 7 % -3, -7 % 3, (1 + 2) * 3
true + 1, 'a' ~ 1 + 2 if false else 1 ~ 2 * 3
1 < 2, 2 <= 2, 'b' > 'ab', 'é' >= 'z', 1 == true, tool.z[4] == 100, tool.z[1] < 0, none != false, 1 == '1'
[1, 2] == [1, 2], (1, 2) == [1, 2], {'a': 1, 'b': 2} == {'b': 2, 'a': 1}, {'a': 1} == {'b': 1}, x == y
0 or 'b', 'a' or 1 // 0, '' and 1 // 0, 1 and [], not 1 == 2, not [] and not {}, none or 0 or '', not x
'a' if 1 else 'b', 'a' if 0 else 'b' if 0 else 'c', ('a' if 0) is defined
'界' in messages[1].content, '' in '', 'x' not in 'abc'
'calls' in messages[2], 2 in [1, 2], 1 in x, 1 in tool
'a' "b", 'tab\t\x41\xe9\u4e16\U0001f642\'\"\\\d', "}} %} {{", (), (1,), [1,], {'a': {'b': 1}}
{'a': 1, 'b': 2, 'a': 3, 'c': 4, 'a': 5}, [1] + [2], (1,) + (2,), x ~ none ~ true ~ [x is defined]
tool, odd, "it's", spaced
tool | tojson, odd | tojson, odd | tojson(ensure_ascii=true), (1, 'a') | tojson, tool | tojson(indent=0)
tool | tojson(indent=4), [] | tojson(indent=2), messages[3] | string, none | string, x | string
messages[-1].role, messages[4] is defined, messages[-5] is defined, messages[0]['role'], tool['items']
nothing.a is defined, 'abc'.content is defined, messages[0].name is defined, messages['a'] is defined
[0, 1, 2, 3][1:], [0, 1, 2, 3][:-1], [0, 1, 2, 3][::-1]
[0, 1, 2, 3][-9:9:2], [0, 1, 2, 3][3:0:-2], [0][5:]
'é世🙂x'[1], 'é世🙂x'[-1], 'é世🙂x'[-4], 'ab'[2] is defined
'ab'[-3] is defined, 'é世🙂x'[::-1], 'é世🙂x'[1:-1], 'ab'[:]
spaced | trim, spaced.strip(), spaced.lstrip(), spaced.rstrip()
'é世aé'.strip('世é'), 'xax' | trim('x'), x | trim
'a,b,,c'.split(','), 'a,b,c'.split(',', 1), ''.split(',')
messages[2].content.split('</plan>')[-1].lstrip('\n')
'aaa'.replace('aa', 'b'), 'aaa' | replace('a', '', 2), '-'.join(['a', 'b']), [1, 'a', none] | join(', ')
'abc'.startswith('ab'), 'abc'.endswith(('x', 'c')), 'abc'.startswith('b'), 'aB'.upper(), 'aB' | lower
'é世' | length, tool | length, x | length, messages | length - 1
'a' + ' b ' | trim + 'c', 'é世' | list, tool | list
tool.items() | list, tool.keys() | list, tool.values() | length
tool['é'] | items | list, x | items | list
tool.get('a'), tool.get('b'), tool.get('b', 1), x | default('d')
'' | default('d'), '' | default('d', true)
[1, 2] | first, 'ab' | last, [] | first is defined, [1, 2] | reverse | list, 'ab' | reverse
messages | selectattr('role', 'equalto', 'user') | list
messages | rejectattr('calls', 'undefined') | list | length
messages | selectattr('content') | map(attribute='role') | join
messages[2].calls | map(attribute='call.id') | list
['a', 'b'] | reject('eq', 'a') | list, [0, 1] | select | list
[' a'] | map('trim') | list, nothing | select | list
1 if [] | select else 0, 1 if {}.items() else 0, messages | selectattr('role', 'in', ['tool']) | list
range(3) | list, range(1, 3) | list, range(3, -1, -2) | list, range(0) | length
x is defined, x is undefined, nothing is none, nothing is not none
not nothing is none, strftime_now is defined
'' is string, tool is mapping, [] is mapping, '' is iterable
1 is iterable, x is iterable, tool is sequence
true is number, true is integer, 1 is boolean, 0 is false
false is false, 1 is true, 1 is eq 1, 1 is ne(1)
"""

STATEMENTS = [
    "{% for m in messages %}{{ loop.index }}{{ loop.index0 }}{{ loop.revindex }}{{ loop.revindex0 }}"
    "{{ loop.first }}{{ loop.last }}{{ loop.length }}{{ loop.previtem is defined and loop.previtem.role }}"
    "{{ loop.nextitem is defined and loop.nextitem.role }};{% endfor %}"
    "{{ m is defined }}{{ loop is defined }}",
    "{% for k, v in tool.items() if k != 'a' %}{{ k }}={{ v }}{% if not loop.last %}, "
    "{% endif %}{% endfor %}",
    "{% for a in 'xy' %}{% for b in [1, 2] %}{{ loop.index }}{% endfor %}{{ a }}{{ loop.index }}{% endfor %}",
    "{% set v = 1 %}{% for i in [1, 2] %}{{ v }}{% if i %}{% set v = v + i %}"
    "{% endif %}{{ v }}{% endfor %}{{ v }}",
    "{% for i in [1, 2] %}{{ v }}{% set v = i %}{% for j in [3] %}{% set v = j %}"
    "{% endfor %}{{ v }}{% endfor %}",
    "{% if messages[0].role == 'system' %}{% set messages = messages[1:] %}"
    "{% endif %}{{ messages | length }}",
    "{% set n = namespace(sum=0) %}{% for i in range(4) %}{% set n.sum = n.sum + i %}{% set n.last = i %}"
    "{% endfor %}{{ n.sum }} {{ n.last }} {{ n.other is defined }}",
    "{% for i in range(6) %}{% if i == 1 %}{% continue %}{% elif i == 4 %}{% break %}{% elif i == 2 %}two"
    "{% else %}{{ i }}{% endif %},{% endfor %}{% for i in x %}never{% endfor %}",
    "{% set v = 1 %}{% generation %}{% set v = 2 %}{{ v }}{% endgeneration %}{{ v }}",
    "a\r\n  {% if true %}\r\nb\rc {{ 'd\r\ne\\\nf' }}{% endif %}\n\n",
    "{ {a} }} %} #} {",
    "",
]

FAULTS = """
x.a; x[0]; x + 'a'; 'a' + nothing; 'a' + 1; 1 // 0; 1 % 0
1 < 'a'; 1 in 'a'; 1 in nothing; x | tojson; [1][::0]
nothing | length; nothing.strip(); 'a'.split(''); range(100001)
raise_exception('no'); (1; 1 +; 'a; '\\x4'
"""

BAD_STATEMENTS = [
    "{% for a in nothing %}{% endfor %}",
    "{% for a, b in [[1]] %}{% endfor %}",
    "{% set tool.a = 1 %}",
    "{% if 1 %}",
    "{% for a in [] %}{% endif %}",
    "{% if 1 %}{% else %}{% else %}{% endif %}",
    "{% break %}",
    "{# a",
    "{{ 1",
]


def spaced_template(rng: random.Random) -> str:
    """Tags of each kind among white space, with each of the signs that control it."""
    parts = []
    for _ in range(6):
        parts += rng.choices(["", " ", "\t", "\n", "\n", "a", "\xa0"], k=3)
        opening, inside, closing = rng.choice(
            [("{%", "set a = 1", "%}"), ("{#", "c", "#}"), ("{{", "1", "}}")]
        )
        last = rng.choice(["", "", "-"] + ["+"] * (opening != "{{"))
        parts.append(f"{opening}{rng.choice(['', '', '-', '+'])} {inside} {last}{closing}")
    return "".join(parts + rng.choices(["", " ", "\n"], k=2))


def render(template: str) -> str:
    return chat_template_utils._compile_jinja_template(template).render(**VARIABLES)


def fails(template: str) -> bool:
    try:
        render(template)
    except Exception:
        return True
    return False


def main() -> None:
    rng = random.Random(1)
    good = ["{{ [" + line + "] }}" for line in EXPRESSIONS.strip().split("\n")] + STATEMENTS
    good += [spaced_template(rng) for _ in range(40)]
    bad = ["{{ " + part + " }}" for part in FAULTS.strip().replace("\n", "; ").split("; ")] + BAD_STATEMENTS
    assert all(map(fails, bad))
    lines = [VARIABLES] + [[each, render(each)] for each in good] + [[each, None] for each in bad]
    pathlib.Path(__file__).with_name("expected.jsonl").write_text(
        "".join(json.dumps(x) + "\n" for x in lines)
    )


if __name__ == "__main__":
    main()
