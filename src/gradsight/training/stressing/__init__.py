"""What a hostile or unlucky order of updates would do to a trained model, with and without the guard."""
