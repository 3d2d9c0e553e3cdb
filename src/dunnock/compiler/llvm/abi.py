"""What each platform's ABI asks of our functions, as LLVM's attributes and module flags."""

from __future__ import annotations

from dunnock.compiler.llvm.target import Target

STACK_PROBE = "stack.probe"
# A linker turns off CET, or Arm's BTI and GCS, for a whole program if one object isn't marked as
# ready for them. Their instructions do nothing on older processors.
_CONTROL_FLOW_PROTECTION = {
    "x86_64": ("cf-protection-branch", "cf-protection-return"),
    "aarch64": ("branch-target-enforcement", "guarded-control-stack"),
}
_MINIMUM = 8  # How LLVM would merge a flag with another module's.


def has_own_stack_probe(target: Target) -> bool:
    return target.is_windows and target.architecture == "x86_64"


def has_unwind_tables(target: Target, *, exported: bool) -> bool:
    """Debuggers, crash reports and Windows's exceptions walk the stack by these. Nothing would
    register those of code that we load, and 32-bit Arm's would need a routine from a library."""
    return exported and target.pointer_bits == 64


def function_attributes(target: Target, *, exported: bool) -> list[str]:
    attributes = ["uwtable"] if has_unwind_tables(target, exported=exported) else []
    if has_own_stack_probe(target):
        attributes.append(f'"probe-stack"="{STACK_PROBE}"')
    elif target.is_windows and not exported:
        # Half a page, since LLVM lets a function leave 1 KB of its frame untouched.
        attributes += ['"probe-stack"="inline-asm"', '"stack-probe-size"="2048"']
    if target.architecture == "aarch64":
        attributes.append('"frame-pointer"="non-leaf"')  # Apple and Windows require the chain.
        attributes += [f'"{name}"' for name in _protections(target, exported)]
    return attributes


def module_flags(target: Target, *, exported: bool) -> str:
    names = _protections(target, exported)
    flags = [f'!{n} = !{{i32 {_MINIMUM}, !"{name}", i32 1}}\n' for n, name in enumerate(names)]
    listed = ", ".join(f"!{n}" for n in range(len(flags)))
    return "".join([f"!llvm.module.flags = !{{{listed}}}\n", *flags]) if flags else ""


def _protections(target: Target, exported: bool) -> tuple[str, ...]:
    marked = exported and target.system == "linux"
    return _CONTROL_FLOW_PROTECTION.get(target.architecture, ()) if marked else ()
