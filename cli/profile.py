"""`--profile`: time and speed by stage."""

import click

from lstmext.runtime.observers import Event


def print_profile(events: list[Event]) -> None:
    totals = {event.name: [0.0, 0.0] for event in events}
    for event in events:
        totals[event.name][0] += event.seconds
        totals[event.name][1] += event.flops
    totals["total"] = [sum(event.seconds for event in events), sum(event.flops for event in events)]
    width = max(map(len, totals))
    click.echo(f"{'stage':{width}} {'ms':>10} {'GFLOP/s':>8}", err=True)
    for name, (seconds, flops) in totals.items():
        rate = f"{flops / seconds / 1e9:.1f}" if flops and seconds else "-"
        click.echo(f"{name:{width}} {seconds * 1e3:10.3f} {rate:>8}", err=True)
