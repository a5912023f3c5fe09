//! Compares the update with a reference Adam in f64. The reference follows Algorithm 1 of Kingma
//! and Ba (2015), with the weight decay of Loshchilov and Hutter (2019) and AMSGrad as in PyTorch.

use crate::prelude::*;

crate::tests![matches_f64_for_1000_steps];

/// The maximum relative RMS error of the weights and of each moment.
const TOLERANCE: f64 = 2e-6;

#[derive(Clone, Default)]
struct Element {
    p: f64,
    m: f64,
    v: f64,
    v_max: f64,
}

fn update_element(x: &mut Element, grad: f64, t: i32, group: &Group) {
    let (beta1, beta2) = group.betas;
    let mut g = if group.maximize { -grad } else { grad };
    if group.decoupled_weight_decay {
        x.p -= group.lr * group.weight_decay * x.p;
    } else {
        g += group.weight_decay * x.p;
    }
    x.m = beta1 * x.m + (1.0 - beta1) * g;
    x.v = beta2 * x.v + (1.0 - beta2) * g * g;
    x.v_max = x.v_max.max(x.v);
    let (mut m, mut v) = (x.m, if group.amsgrad { x.v_max } else { x.v });
    if group.bias_correction {
        m /= 1.0 - beta1.powi(t);
        v /= 1.0 - beta2.powi(t);
    }
    x.p -= group.lr * m / (v.sqrt() + group.eps);
}

fn compute_rms_error(actual: &[f32], expected: impl Iterator<Item = f64> + Clone) -> f64 {
    let squared_errors = zip(actual, expected.clone()).map(|(&a, b)| (f64::from(a) - b).powi(2));
    (squared_errors.sum::<f64>() / expected.map(|x| x * x).sum::<f64>()).sqrt()
}

fn compare_with_reference(backend: &Backend, config: Config, dtype: DType) {
    const LEN: usize = 300;
    let mut rng = Rng(2);
    let mut model = Model::from_values(backend, config, dtype, &rng.uniform_vec(LEN, 1.0));
    let init_element = |p: f32| Element { p: p.into(), ..Element::default() };
    let mut expected: Vec<_> = model.state(0).p.into_iter().map(init_element).collect();
    let grad_mean = rng.uniform_vec(LEN, 0.02);
    let scale = if config.loss_scale.is_some() { 1000.0 } else { 1.0 };

    for t in 1..=1000 {
        let group = config.group.lr(config.group.lr * f64::from(1100 - t) / 1000.0);
        model.adam.set_lr(group.lr).unwrap();
        let grad: Vec<_> =
            grad_mean.iter().map(|d| (d + 0.1 * rng.uniform()) * scale as f32).collect();
        model.step(&[&grad]);

        let unscaled = grad.iter().map(|&g| f64::from(g) / scale);
        let norm = unscaled.clone().map(|g| g * g).sum::<f64>().sqrt();
        let clip_factor =
            config.max_grad_norm.map_or(1.0, |max_norm| (max_norm / (norm + 1e-6)).min(1.0));
        for (x, g) in expected.iter_mut().zip(unscaled) {
            update_element(x, g * clip_factor, t, &group);
        }
    }

    let actual = model.state(0);
    let errors = [
        compute_rms_error(&actual.p, expected.iter().map(|x| x.p)),
        compute_rms_error(&actual.m, expected.iter().map(|x| x.m)),
        compute_rms_error(&actual.v, expected.iter().map(|x| x.v)),
    ];
    assert!(errors.iter().all(|&e| e < TOLERANCE), "{errors:?} for {dtype} and {config:?}");
}

fn matches_f64_for_1000_steps(backend: &Backend) {
    let adamw = Config::adamw(1e-3).offload(backend.offload);
    let adam = Config::adam(1e-3).weight_decay(0.05).offload(backend.offload);
    DTYPES.into_iter().for_each(|dtype| compare_with_reference(backend, adamw, dtype));
    for config in [
        adam,
        adam.amsgrad(true).betas((0.8, 0.9)).eps(1e-3),
        adamw.maximize(true).bias_correction(false),
        adamw.betas((0.0, 0.95)).max_grad_norm(1.0).loss_scale(1000.0),
    ] {
        compare_with_reference(backend, config, F32);
    }
}
