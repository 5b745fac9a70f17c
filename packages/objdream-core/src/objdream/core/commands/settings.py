"""The command `objdream settings`."""

import json
import shutil

import click


@click.command("settings")
@click.argument("pattern", default="")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
@click.option("--markdown", is_flag=True, help="Print the settings as the Markdown page of the manual.")
def settings(pattern: str, as_json: bool, markdown: bool) -> None:
    """List the settings, with their meanings and their defaults in each preset.

    PATTERN is a part of a key, or a whole key with * for any text. If no key matches, the descriptions are searched.

    \b
    Examples:
      objdream settings
      objdream settings learning_rate
      objdream settings 'stage2.*_share' --json
    """
    from objdream.core.commands import settings_reference as reference

    if as_json and markdown:
        raise click.UsageError("give --json or --markdown, not both")
    found = reference.find_settings(pattern)
    if as_json:
        click.echo(json.dumps({setting.key: setting.as_json() for setting in found}))
    elif markdown:
        click.echo(reference.as_markdown(found), nl=False)
    else:
        click.echo(reference.as_text(found, shutil.get_terminal_size().columns))
