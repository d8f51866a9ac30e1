import json


def scan_events(cli, *arguments):
    """Run `scan --json`, and return the events of all frames."""
    lines = cli("scan", "--json", *arguments).stdout.splitlines()
    return [event for line in lines for event in json.loads(line).get("events", [])]
