from examples import encrypted_inference, encrypted_training, secure_aggregation


def test_encrypted_inference_over_processes_agrees_with_plaintext():
    assert encrypted_inference.agreement(count=200) >= 0.995


def test_encrypted_training_ends_within_a_point_of_plain_training():
    encrypted, plain = encrypted_training.accuracies(epochs=2)
    assert plain > 0.7
    assert abs(encrypted - plain) <= 0.01


def test_federated_averaging_learns_and_keeps_single_updates_back(capsys):
    assert secure_aggregation.accuracy(rounds=3) > 0.7
    assert "A single update stays where it is" in capsys.readouterr().out
