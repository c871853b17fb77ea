BEGIN TRANSACTION;
CREATE TABLE winners (gpu, triton, problem, plan, PRIMARY KEY (gpu, triton, problem));
INSERT INTO "winners" VALUES('H100 (132 multiprocessors)','3.6.0','[64, "float16", false, false, false, ["float16", [false, true], true], [[8, 8, "relu", true, ["float16", [false, true], true]]]]','[["LayerStep", {"arithmetic": "native", "depth": 1, "k": 16, "m": 64, "n": 16, "splits": 1, "staged": false, "stages": 5, "tma": false, "warps": 4}]]');
INSERT INTO "winners" VALUES('H100 (132 multiprocessors)','3.6.0','[64, "float16", false, false, false, ["float16", [false, true], true], [[16, 8, "relu", true, ["float16", [false, true], true]]]]','[["TorchStep", {"depth": 1}]]');
COMMIT;
PRAGMA user_version = 1;
