#!/usr/bin/env python3
"""Describe the ABI as a list of facts, and compare it with a recorded list.

A change is compatible if every recorded fact still holds. A struct that starts with struct_size has no fact about its
length, so it may grow at the end. Types and the order of fields fix a layout, so one list serves every processor.
"""
import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

PUBLIC = re.compile("lmngr_|lmcoll_", re.IGNORECASE)
ALLOCATED_BY_LIBRARY = {"lmcoll_setup", "lmcoll_group_setup", "lmcoll_message", "lmcoll_task"}
HEADING = "# What programs built against lmngr rely on. `./dev abi` writes this file, and `./dev ship abi` checks it."


def output(*command, stdin=None):
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout


def clang(include, *flags, after=""):
    source = "".join(f"#include <lmngr/{header.name}>\n" for header in sorted(include.glob("lmngr/*.h")))
    return output("clang", f"-I{include}", *flags, "-xc", "-", stdin=source + after)


def children(node, kind):
    return [child for child in node.get("inner", []) if child["kind"] == kind]


def constant(node):
    """The value in the first constant expression below the node, or None."""
    for child in node.get("inner", []):
        value = int(child["value"]) if child["kind"] == "ConstantExpr" else constant(child)
        if value is not None:
            return value
    return None


def layout(node):
    """A bit-field's width and the attributes that move fields."""
    marks = [child["kind"] for child in node.get("inner", []) if child["kind"].endswith("Attr")]
    value = constant(node) if marks or node.get("isBitfield") else None
    return "".join(f" {mark}" for mark in marks + [value] if mark is not None)


def can_grow(node):
    first = [field.get("name") for field in children(node, "FieldDecl")][:1]
    return first == ["struct_size"] or node.get("name") in ALLOCATED_BY_LIBRARY


def struct_facts(node, name):
    fields = children(node, "FieldDecl")
    yield f"{name}: {'may grow' if can_grow(node) else f'{len(fields)} fields'}{layout(node)}"
    for i, field in enumerate(fields):
        kind = re.sub(r" at [^)]*\)", ")", field["type"]["qualType"])  # an unnamed type is known by its path
        yield f"{name} field {i:02} {field.get('name', '')}: {kind}{layout(field)}"
    for i, inner in enumerate(children(node, "RecordDecl")):
        if inner.get("completeDefinition"):
            yield from struct_facts(inner, f"{name} inner {inner['tagUsed']} {i}")


def enum_facts(node):
    value = -1
    for member in children(node, "EnumConstantDecl"):
        given = constant(member)
        value = value + 1 if given is None else given
        if PUBLIC.match(member["name"]):
            yield f"constant {member['name']}: {value}"


def header_facts(include):
    tree = json.loads(clang(include, "-fsyntax-only", "-Xclang", "-ast-dump=json"))
    asserts = ""
    for node in tree["inner"]:
        kind, name = node["kind"], node.get("name", "")
        if kind == "EnumDecl":
            yield from enum_facts(node)
        elif not PUBLIC.match(name):
            continue
        elif kind in ("FunctionDecl", "TypedefDecl", "VarDecl"):
            yield f"{'inline' if node.get('inline') else kind[:-4].lower()} {name}: {node['type']['qualType']}"
        elif kind == "RecordDecl" and node.get("completeDefinition"):
            yield from struct_facts(node, f"{node['tagUsed']} {name}")
            if can_grow(node) and name not in ALLOCATED_BY_LIBRARY:
                last = children(node, "FieldDecl")[-1]["name"]
                asserts += (f"_Static_assert(__builtin_offsetof(struct {name}, {last}) + sizeof ((struct {name} *)0)->"
                            f'{last} == sizeof(struct {name}), "padding would hide the next field of {name}");\n')
    for name, value in re.findall(r"^#define (\S+) (.+)$", clang(include, "-E", "-dM", after=asserts), re.MULTILINE):
        if PUBLIC.match(name) and "VERSION" not in name:
            yield f"constant {name}: {value}"
    clang(include, "-fsyntax-only", after=asserts)


def library_facts(library):
    soname = re.search(r"SONAME\s+(\S+)", output("objdump", "-p", library)).group(1)
    for line in output("nm", "-D", "--defined-only", library).splitlines():
        _, kind, symbol = line.split()
        if kind != "A" and "_PRIVATE_" not in symbol:
            yield f"symbol {symbol.replace('@@', '@')}: {soname}"


def export_faults(facts):
    """Each declared function is exported with a version, and nothing else is but the unversioned wrappers."""
    names = [fact.split(":")[0].split(" ", 1) for fact in facts]
    declared = {name for kind, name in names if kind in ("function", "var")}
    declared.discard("lmcoll_module_init")  # a module's library defines it
    symbols = {name for kind, name in names if kind == "symbol"}
    versioned = {symbol.split("@")[0] for symbol in symbols if "@" in symbol}
    yield from (f"{name} is declared but not exported with a version; see cmake/*.map" for name in declared - versioned)
    wrappers = ("madvise", "posix_madvise", "process_madvise", "shmat")
    yield from (f"{name} is exported but not declared" for name in symbols
                if name.split("@")[0] not in declared and name not in wrappers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("description", type=Path)
    parser.add_argument("include", type=Path)
    parser.add_argument("libraries", nargs="+")
    args = parser.parse_args()
    try:
        facts = set(header_facts(args.include)).union(*map(library_facts, args.libraries))
    except subprocess.CalledProcessError as error:
        sys.exit(f"abi: {error.cmd[0]} failed")
    if faults := sorted(export_faults(facts)):
        sys.exit("\n".join(f"abi: {fault}" for fault in faults))
    is_new = args.action == "record" and not args.description.exists()
    recorded = set() if is_new else set(args.description.read_text().splitlines()) - {HEADING}
    for fact in sorted(facts ^ recorded):
        print("new: " if fact in facts else "lost:", fact)
    if args.action == "record":
        args.description.write_text("\n".join([HEADING, *sorted(facts), ""]))
    elif recorded - facts:
        sys.exit("abi: the change is incompatible with programs already built")


if __name__ == "__main__":
    main()
