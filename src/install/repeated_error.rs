//! Keeps a condition's message stable while an error repeats.
//!
//! The API server may word the same error differently each time, and every status write triggers another reconcile.
//! A condition that always quoted the latest error would therefore be rewritten for ever.

use parking_lot::Mutex;

use crate::k8s::{
    error::{ApiError, ErrorClass},
    view::Meta,
};

/// Remembers the first error of a series. Another process starts its own series, and so rewrites the message once.
#[derive(Default)]
pub struct RepeatedError(Mutex<Option<(Series, ApiError)>>);

/// Errors are in one series while all of this is equal.
#[derive(PartialEq)]
struct Series {
    uid: String,
    generation: i64,
    is_permanent: bool,
}

impl RepeatedError {
    /// Records an error in reconciling `object`, and returns the first error of its series.
    pub fn first_of_series(&self, object: &Meta, error: &ApiError) -> ApiError {
        let is_permanent = error.class() == ErrorClass::Permanent;
        let series = Series { uid: object.uid.clone(), generation: object.generation, is_permanent };
        let mut remembered = self.0.lock();
        remembered.take_if(|(earlier, _)| *earlier != series);
        remembered.get_or_insert_with(|| (series, error.clone())).1.clone()
    }

    /// Ends the series, after a success.
    pub fn clear(&self) {
        *self.0.lock() = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unavailable(text: &str) -> ApiError {
        ApiError::Unavailable(text.into())
    }

    fn after_one_error() -> RepeatedError {
        let errors = RepeatedError::default();
        errors.first_of_series(&Meta::default(), &unavailable("first"));
        errors
    }

    #[test]
    fn a_reworded_error_keeps_the_first_text() {
        assert_eq!(after_one_error().first_of_series(&Meta::default(), &unavailable("second")), unavailable("first"));
    }

    #[test]
    fn another_object_generation_or_class_starts_a_new_series() {
        for (object, error) in [
            (Meta { uid: "other".into(), ..Meta::default() }, unavailable("second")),
            (Meta { generation: 2, ..Meta::default() }, unavailable("second")),
            (Meta::default(), ApiError::Refused("second".into())),
        ] {
            assert_eq!(after_one_error().first_of_series(&object, &error), error);
        }
    }

    #[test]
    fn a_success_ends_the_series() {
        let errors = after_one_error();
        errors.clear();
        assert_eq!(errors.first_of_series(&Meta::default(), &unavailable("second")), unavailable("second"));
    }
}
