"""The callbacks `centrifuge` and `centrifuge_verify` of ms-swift, which loads a plugin by its path.

`python -m centrifuge.plugins.ms_swift` prints that path.
"""

if __name__ == "__main__":
    print(__file__)
else:
    from swift.callbacks import callbacks_map

    from centrifuge import PatchCallback

    callbacks_map["centrifuge"] = lambda args, trainer: PatchCallback()
    callbacks_map["centrifuge_verify"] = lambda args, trainer: PatchCallback(verify=True)
