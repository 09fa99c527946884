from slotyard_cli.sharing import branches


def test_each_queue_hangs_from_its_parent():
    paths = ["root", "root.ml", "root.ml.train", "root.ml.eval", "root.web", "root.web.ml"]

    assert list(branches(paths)) == ["root", "├─ ml", "│  ├─ train", "│  └─ eval", "└─ web", "   └─ ml"]
