"""Says which molecules count as one when a table is split."""

import hashlib

from rdkit import Chem, rdBase
from rdkit.Chem import rdFingerprintGenerator

# Morgan's algorithm looks at a graph as message passing does. The radius is the default depth.
NEIGHBOURHOODS = rdFingerprintGenerator.GetMorganGenerator(
    radius=4, useBondTypes=False, includeRedundantEnvironments=True
)


def identity(mol: Chem.Mol) -> bytes:
    """The same for all spellings of a molecule, and for molecules that look alike to the model.

    It keeps the skeleton, the hydrogens on each carbon, and the number of hydrogens at charge 0.
    So it ignores atom maps, isotopes, stereochemistry, and where charges and mobile hydrogens sit.
    """
    with rdBase.BlockLogs():
        mol = Chem.RemoveAllHs(mol, sanitize=False)
    mol.UpdatePropertyCache(strict=False)
    Chem.FastFindRings(mol)
    kinds, hydrogens = [], 0
    for atom in mol.GetAtoms():
        element, count = atom.GetAtomicNum(), atom.GetTotalNumHs()
        kinds.append(100 * element + 2 * count * (element == 6) + atom.IsInRing())
        hydrogens += count - atom.GetFormalCharge()
    counts = NEIGHBOURHOODS.GetSparseCountFingerprint(mol, customAtomInvariants=kinds)
    return hashlib.sha256(repr((hydrogens, counts.GetNonzeroElements())).encode()).digest()
