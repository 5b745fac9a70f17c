"""The spatio-temporal object encoder (Sec. 3.2) and its pretraining (Sec. 3.4)."""
