//! The experts of an open model. `skinnygemm.StoredStack` and `skinnygemm.ExpertLayer` wrap these.

use pyo3::prelude::*;
use skinnygemm_checkpoint::{ExpertLayer, Stack};

use crate::checkpoint::array;
use crate::errors::{Argument, OrRaise};
use crate::weight::{self, PyWeight};

#[pyclass(frozen, name = "StoredStack", module = "skinnygemm._core")]
pub struct PyStoredStack(pub Stack);

#[pymethods]
impl PyStoredStack {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn shape(&self) -> (usize, usize, usize) {
        let [n, k] = self.0.shape();
        (self.0.indices().len(), n, k)
    }

    fn indices(&self) -> &[usize] {
        self.0.indices()
    }

    fn expert_map(&self) -> Vec<i32> {
        self.0.expert_map()
    }

    fn layers(&self) -> Vec<Vec<&str>> {
        self.0.layers().map(|layers| layers.iter().map(|layer| layer.name()).collect()).collect()
    }

    fn select(&self, py: Python<'_>, indices: Vec<usize>) -> PyResult<Self> {
        self.0.select(&indices).map(Self).or_raise(py)
    }

    fn groups(&self, py: Python<'_>) -> PyResult<Vec<Self>> {
        Ok(py.detach(|| self.0.groups()).or_raise(py)?.into_iter().map(Self).collect())
    }

    /// Also gives the stack's warning. `part` is where the rows start and end, and then the columns.
    fn weight(&self, device: &Bound<'_, PyAny>, part: [usize; 4]) -> PyResult<(PyWeight, Option<String>)> {
        let (place, [top, bottom, left, right]) = (weight::placement(Argument("weight", "device"), device)?, part);
        let read = || -> skinnygemm_checkpoint::Result<_> {
            Ok((self.0.part_for(top..bottom, left..right, place)?.into(), self.0.warning()?))
        };
        device.py().detach(read).or_raise(device.py())
    }

    fn bias<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some(bias) = py.detach(|| self.0.bias()).or_raise(py)? else { return Ok(None) };
        array(py, &bias.to_bytes().or_raise(py)?, bias.dtype(), bias.shape()).map(Some)
    }
}

#[pyclass(frozen, name = "ExpertLayer", module = "skinnygemm._core")]
pub struct PyExpertLayer(pub ExpertLayer);

#[pymethods]
impl PyExpertLayer {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn gate_up(&self) -> PyStoredStack {
        PyStoredStack(self.0.gate_up().clone())
    }

    fn down(&self) -> PyStoredStack {
        PyStoredStack(self.0.down().clone())
    }

    fn is_gated(&self) -> bool {
        self.0.is_gated()
    }

    fn is_interleaved(&self) -> bool {
        self.0.is_interleaved()
    }

    fn select(&self, py: Python<'_>, indices: Vec<usize>) -> PyResult<Self> {
        self.0.select(&indices).map(Self).or_raise(py)
    }

    fn groups(&self, py: Python<'_>) -> PyResult<Vec<Self>> {
        Ok(py.detach(|| self.0.groups()).or_raise(py)?.into_iter().map(Self).collect())
    }
}
