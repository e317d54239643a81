// The columns that describe a tensor.

import { h } from "../dom.js";
import { bytes, shape } from "../format.js";

export const elements = (tensor) => tensor.shape.reduce((product, size) => product * size, 1);

export const TENSOR_COLUMNS = [
  {
    key: "name",
    title: "Tensor",
    cell: (row) => [
      h("code.text", row.name || "(the record itself)"),
      row.has_nan && [" ", h("span.badge.bad", "has NaN")],
    ],
  },
  {
    key: "dtype",
    title: "Type",
    cell: (row) => h("span.nowrap", row.dtype_before && `${row.dtype_before} → `, row.dtype),
  },
  {
    key: "shape",
    title: "Shape",
    numeric: true,
    value: elements,
    cell: (row) => (row.shape_before ? `${shape(row.shape_before)} → ` : "") + shape(row.shape),
  },
  { key: "bytes", title: "Size", numeric: true, cell: (row) => bytes(row.bytes) },
];
