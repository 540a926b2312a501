//! Moorline installed as pods.
