import torch
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode

from gradsight import BPDAWrapper, demo
from gradsight.loading import load_model


def accuracy(model, x, y):
    return (model(x).argmax(1) == y).float().mean().item()


def pgd(model, x, y):
    moved = x
    for _ in range(10):
        (gradient,) = torch.autograd.grad(cross_entropy(model(moved.requires_grad_()), y), moved)
        moved = (moved.detach() + demo.EPS / 4 * gradient.sign()).clamp(x - demo.EPS, x + demo.EPS).clamp(0, 1)
    return moved


def test_images_ship_with_their_classes_and_licence():
    test, train = demo.test_data(), demo.train_data()
    assert (test.x.shape, train.x.shape) == ((500, 1, 28, 28), (2000, 1, 28, 28))
    assert [test.classes[label] for label in test.y[:3]] == ["Ankle boot", "Pullover", "Trouser"]
    assert "Zalando" in demo.TEST_FILE.with_name("NOTICE").read_text()


def test_the_defence_masks_a_net_that_has_some_real_robustness():
    model, (x, y) = load_model(demo.MODEL).model, demo.test_data().tensors()
    seen_through = torch.nn.Sequential(BPDAWrapper(model.squeeze), model.net)
    naive, repaired = (accuracy(model, pgd(attacked, x, y), y) for attacked in (model, seen_through))
    assert naive == accuracy(model, x, y) > 0.75
    assert 0.5 < repaired < naive - 0.08


def test_the_net_is_cheap():
    with FlopCounterMode(display=False) as counter:
        demo.network()(torch.zeros(1, 1, 28, 28))
    assert 0 < counter.get_total_flops() / 2 < 300_000
