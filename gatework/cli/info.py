"""`gatework info`."""

import dataclasses

import gatework as gw
from gatework.cli.arguments import Json
from gatework.cli.output import print_json


def info(json: Json = False) -> None:
    """Shows versions, devices, and which kernels will be used."""
    if json:
        print_json(dataclasses.asdict(gw.info()))
    else:
        print(gw.info())
