export const JSON_TYPE = "application/json";
export const CSV_TYPE = "text/csv";
const TYPES = {
  npy: "application/x-npy",
  npz: "application/x-npz",
  csv: CSV_TYPE,
  tsv: CSV_TYPE,
  parquet: "application/vnd.apache.parquet",
};

/** Any image or recording goes as one, so that the server can say which formats it reads. */
export function typeOf(file, otherwise) {
  const media = /^(image|audio)\//.exec(file.type)?.[0];
  return TYPES[file.name.split(".").at(-1).toLowerCase()] ?? (media ? `${media}*` : otherwise);
}
