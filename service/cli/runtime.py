"""hipfind runtime."""

from __future__ import annotations

import shlex

import click


@click.command()
@click.option("--cflags", is_flag=True, help="The flags with which to compile.")
@click.option("--libs", is_flag=True, help="The flags with which to link.")
def runtime(cflags: bool, libs: bool) -> None:
    """Print the flags with which a C or C++ program builds against hipfind.h. With neither option, both."""
    from hipfind.kernels.runtime import library_path

    folder = library_path().parent
    compiling, linking = [f"-I{folder}"], [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lhipfind"]
    if cflags == libs:
        click.echo(shlex.join([*compiling, *linking]))
    else:
        click.echo(shlex.join(compiling if cflags else linking))
